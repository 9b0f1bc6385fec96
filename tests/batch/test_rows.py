"""Batch files, as people really save them."""

import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftline import InputError
from draftline.batch.rows import open_rows

PROMPTS = ["Hi, é", 'Say "no"; twice']
FILES = {
    "a.txt": '\nHi, é \n\nSay "no"; twice',
    "a.jsonl": '{"Prompt": "Hi, é"},\n\n{"prompt": "Say \\"no\\"; twice", "system": null}\n',
    "lines": '{"prompt": "Hi, é"}\n"Say \\"no\\"; twice"\n',
    "array.json": json.dumps([{"prompt": prompt} for prompt in PROMPTS], indent=2),
    "strings.json": json.dumps(PROMPTS),
    "pretty.jsonl": "\n".join(json.dumps({"prompt": prompt}, indent=1) for prompt in PROMPTS),
    "a.csv": 'note,prompt\n,"Hi, é"\n,\nx,"Say ""no""; twice"\n',
    "semicolons.CSV": 'sep=;\nMy prompts, May;;\n\n PROMPT ;Note;\nHi, é;;\n;;\n"Say ""no""; twice";1;\n',
    "column.csv": 'Prompt\nHi, é\n"Say ""no""; twice"\n',
    "a.tsv": 'prompt\tmy note\nHi, é\t\nSay "no"; twice\tx',
    "piped": 'the note,prompt\n,"Hi, é"\nx,"Say ""no""; twice"\n',
    "excel.txt": 'my note\tprompt\n\t"Hi, é"\n\t"Say ""no""; twice"\n',
}


def rows_of(folder, name, text, encoding="utf-8"):
    (folder / name).write_bytes(text.encode(encoding))
    with open_rows(folder / name) as rows:
        return list(rows)


@pytest.mark.parametrize(
    ("encoding", "ending"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-16-le", "\r")]
)
@pytest.mark.parametrize("name", FILES)
def test_every_form_gives_the_same_rows(tmp_path, name, encoding, ending):
    rows = rows_of(tmp_path, name, FILES[name].replace("\n", ending), encoding)
    assert [(row.id, row.prompt, row.system, row.error) for row in rows] == [
        (number, prompt, None, "") for number, prompt in enumerate(PROMPTS, 1)
    ]


def test_text_that_only_looks_like_another_format_stays_text(tmp_path):
    for lines in (
        ["[urgent] Hi", "prompt"],
        ["Define quick, prompt, and slow", "{x}"],
        ["{name} is who?"],
        ['["a"] sorted'],
        ['{"a":1} is?'],
    ):
        assert [row.prompt for row in rows_of(tmp_path, "a.txt", "\n".join(lines))] == lines


def test_tabs_need_no_quoting_and_code_keeps_its_indent(tmp_path):
    rows = rows_of(tmp_path, "a.tsv", 'prompt\tSystem prompt\n"Hi" in French?\tS\n"  a\n  b"\t')
    assert [(row.prompt, row.system) for row in rows] == [('"Hi" in French?', "S"), ("  a\n  b", None)]


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.jsonl", '{"prompt": "a"}\n\n{"prompt": ', "Line 3 is not JSON"),
        ("a.jsonl", '{"prompt": "a"}\n{"text": "a"}', "Line 2 has no prompt"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": "a", "PROMPT": "b"}', "Line 2 has a key twice"),
        ("a.jsonl", '{"prompt": "a"}\n{"prompt": "a", "id": NaN}', "Line 2 has an id"),
        ("a.json", '[{"prompt": "a"},\n\n 7]', "Line 3 is not an object"),
        ("a.csv", 'id,prompt\n1,"a\nb"\n2,Hi, you', "Line 4 has more cells"),
    ],
)
def test_a_bad_row_names_its_line(tmp_path, name, text, words):
    good, bad = rows_of(tmp_path, name, text)
    assert (good.error, words in bad.error) == ("", True)


@pytest.mark.parametrize(
    ("name", "text", "words"),
    [
        ("a.csv", "id,text\n1,Hi", "no column named prompt"),
        ("a.csv", 'id,prompt\n1,a\n2,"Hi\n3,b', "stray quote in the row at line 3"),
        ("a.json", '[{"prompt": "a"},\n{"prompt": "b"}', "line 2 .it is cut short"),
        ("a.json", '[{"prompt": "a"},\n{"prompt" "b"}]', "line 2 .Expecting ':'"),
        ("a.xlsx", "PK\x03\x04", "not a readable workbook"),
        ("a.txt", "\xff\xfea\0\n\0b", "not UTF-16 text .line"),
    ],
)
def test_a_flaw_in_the_whole_file_is_refused(tmp_path, name, text, words):
    with pytest.raises(InputError, match=words):
        rows_of(tmp_path, name, text, "latin-1")


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a.csv", "a.txt"])
def test_many_rows_are_read_whole_and_never_held_together(tmp_path, name):
    prompts = [f"{n} {'é' * 700}" for n in range(3000)]
    lines = map(json.dumps, prompts) if name == "a.jsonl" else ["prompt"] * (name == "a.csv") + prompts
    (tmp_path / name).write_text(json.dumps(prompts) if name == "a.json" else "\n".join(lines))
    tracemalloc.start()
    with open_rows(tmp_path / name) as rows:
        same = [row.prompt == prompt for row, prompt in zip(rows, prompts, strict=True)]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert all(same)
    assert peak < (tmp_path / name).stat().st_size / 3


@given(
    st.sampled_from(list(FILES)),
    st.integers(0, 80),
    st.integers(0, 9),
    st.text('[]{}",:;\t\n\\a1', max_size=5),
)
def test_a_damaged_file_gives_rows_or_a_clear_error(tmp_path, name, at, length, damage):
    try:
        outcome = [
            row.error or "fine."
            for row in rows_of(tmp_path, name, FILES[name][:at] + damage + FILES[name][at + length :])
        ]
    except InputError as error:
        outcome = [str(error)]
    assert all(sentence.endswith(".") for sentence in outcome)
