"""People's own tables and other tools' files, in and out."""

import csv
import gzip
import io
import json

import pytest

from draftline import InputError
from draftline.batch.rows import open_rows
from draftline.batch.table_formats import csv_cell
from tests.rigs.process import assert_refused, draftline, json_of

REVIEWS = 'sku,text,rating,\nA1,"Bad, {rating}",1,\n=2+2,Crème,,\n-3,+47 123,@5,\n'
SCHEMA = json.dumps(
    {
        "properties": {
            "mood": {"const": "=1+1"},
            "where": {"properties": {"x": {"const": -1.5}}, "required": ["x"]},
            "text": {"const": "t"},
        },
        "required": ["mood", "where", "text"],
    }
)
HI = [{"role": "user", "content": "Hi"}]


def rows_of(tmp_path, name, content, **options):
    (path := tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    with open_rows(path, **options) as rows:
        return [*rows]


def lines(*rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.fixture
def batch(tmp_path, main_gguf, kernels, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return ("batch", "-m", main_gguf, "-md", "none", "--seed", 1)


def results(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_a_column_or_a_template_makes_the_prompt(tmp_path):
    def prompts(**options):
        return [row.prompt for row in rows_of(tmp_path, "r.csv", REVIEWS, **options)]

    assert prompts(column="Text") == ["Bad, {rating}", "Crème", "+47 123"]
    expected = ['Bad, {rating} (1) {"a": {b}}', 'Crème () {"a": {b}}', '+47 123 (@5) {"a": {b}}']
    assert prompts(template='{text} ({Rating}) {"a": {b}}') == expected
    assert prompts(column="text", template='{input} ({rating}) {"a": {b}}') == expected


def test_without_a_prompt_the_keys_that_were_found_are_listed(tmp_path):
    with pytest.raises(InputError, match=r"sku, text, rating.*--column"):
        rows_of(tmp_path, "r.csv", REVIEWS)
    assert (
        "only question, answer: name the right one with --column"
        in rows_of(tmp_path, "r.jsonl", lines({"question": "a", "answer": "b"}))[0].error
    )
    assert (
        "no b for the template"
        in rows_of(tmp_path, "r.jsonl", lines({"a": 1, "b": 2}, {"a": 3}), template="{a}{b}")[1].error
    )


@pytest.mark.parametrize("delimiter", ",;")
def test_the_table_has_the_columns_the_answer_and_its_fields_and_no_formula(batch, tmp_path, delimiter):
    with (tmp_path / "r.csv").open("w", encoding="cp1252", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([*csv.reader(io.StringIO(REVIEWS)), ["D4", "", "2"]])
    command = (*batch, "r.csv", "--column", "text", "--json-schema", SCHEMA, "--table", "t.csv")
    assert_refused(draftline(*command), "--encoding")
    assert draftline(*command, "--encoding", "cp1252").returncode == 1
    data = (tmp_path / "t.csv").read_bytes()
    header, first, second, third, failed = csv.reader(
        io.StringIO(data.decode()[1:], newline=""), delimiter=delimiter
    )
    assert (data[:3], header) == (
        b"\xef\xbb\xbf",
        ["sku", "text", "rating", "answer", "mood", "where.x", "draftline.text", "error"],
    )
    assert [first[:3], second[:3], third[:3]] == [
        ["A1", "Bad, {rating}", "1"],
        ["'=2+2", "Crème", ""],
        ["-3", "'+47 123", "'@5"],
    ]
    assert first[3:] == [
        results(tmp_path / "t.csv.jsonl")[0]["text"],
        "'=1+1",
        "-1.5" if delimiter == "," else "-1,5",
        "t",
        "",
    ]
    assert (failed[0], "has no text" in failed[-1]) == ("D4", True)


def test_a_table_never_replaces_another_file_and_o_names_it(batch, tmp_path):
    (tmp_path / "p.txt").write_text("Hi\n")
    (tmp_path / "mine.csv").write_text("precious")
    assert_refused(draftline(*batch, "p.txt", "--table", "mine.csv"), "--overwrite")
    assert_refused(draftline(*batch, "mine.csv", "--table", "mine.csv", "--overwrite"), "of its own")
    assert_refused(draftline(*batch, "p.txt", "--table", "t.ods"), ".csv")
    assert_refused(draftline(*batch, "p.txt", "-o", "o.jsonl", "--prompt-template", "{text}"), "{text}")
    assert "--table" in draftline(*batch, "p.txt", "-n", 2, "-o", "labels.csv").stderr
    assert (tmp_path / "mine.csv").read_text() == "precious"


def test_other_tools_rows_are_read_each_with_its_id_and_settings(batch, tmp_path, engine):
    rows = [
        {
            "custom_id": "chat",
            "url": "/v1/chat/completions",
            "body": {"model": "any", "messages": HI, "max_tokens": 3, "seed": 5},
        },
        {"custom_id": "text", "method": "POST", "url": "/v1/completions", "body": {"prompt": "Once"}},
        {"custom_id": "claude", "params": {"system": "Be brief.", "messages": HI}},
        {"instruction": "Shout.", "input": "river", "output": "RIVER"},
        {"id": "s", "conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]},
        {"question_id": 81, "turns": ["Hi", "More"]},
        {"custom_id": "vectors", "url": "/v1/embeddings", "body": {}},
    ]
    (tmp_path / "in.jsonl.gz").write_bytes(gzip.compress(lines(*rows).encode()))
    done = draftline(*batch, "in.jsonl.gz", "-n", 6, "-o", "out.jsonl")
    assert all(
        word in done.stderr for word in ("OpenAI or vLLM", "Anthropic", "Alpaca", "ShareGPT", "MT-Bench")
    )

    def said(prompt, **options):
        return engine.generate(prompt, **{"seed": 1, "max_tokens": 6} | options).text

    turns = [
        said("Hi"),
        said([*HI, {"role": "assistant", "content": said("Hi")}, {"role": "user", "content": "More"}]),
    ]
    *found, refused = results(tmp_path / "out.jsonl")
    assert {row["id"]: row["text"] for row in found} == {
        "chat": said("Hi", max_tokens=3, seed=5),
        "text": said("Once", raw=True),
        "claude": said("Hi", system="Be brief."),
        4: said("Shout.\n\nriver"),
        "s": turns[0],
        81: turns[1],
    }
    assert (found[0]["custom_id"], found[-1]["turns"], "url must be" in refused["error"]) == (
        "chat",
        turns,
        True,
    )
    assert (
        json.loads(draftline(*batch, "in.jsonl.gz", "-n", 6, "-o", "out.jsonl", "--json").stdout)["kept"] == 6
    )


def test_cut_answers_are_counted_and_a_larger_limit_redoes_only_those(batch, tmp_path):
    def asking(word):
        return {"body": {"messages": HI, "grammar": f'root ::= "{word}"'}}

    (tmp_path / "in.jsonl").write_text(lines(asking("short"), asking("rather longer"), asking("x" * 40)))
    command = (*batch, "in.jsonl", "-o", "out.jsonl")
    runs = [draftline(*command, "-n", limit, "--json") for limit in (8, 8, 20, 60, 60, -1)]
    counts = [json.loads(done.stdout) for done in runs]
    assert [done.returncode for done in runs] == [3, 3, 3, 0, 0, 0]
    assert [(one["answered"], one["cut"]) for one in counts] == [
        (3, 2),
        (0, 2),
        (2, 1),
        (1, 0),
        (0, 0),
        (0, 0),
    ]
    assert [row["text"] for row in results(tmp_path / "out.jsonl")] == ["short", "rather longer", "x" * 40]
    refused = draftline(*command, "-n", 4)
    assert (refused.returncode, "other settings" in refused.stderr.splitlines()[-1]) == (2, True)


@pytest.mark.parametrize(
    "command", [("run", "Hi"), ("chat",), ("batch", "-", "-o", "o.jsonl")], ids=lambda words: words[0]
)
def test_json_that_is_cut_short_is_pointed_out(batch, command):
    done = draftline(*command, *batch[1:], "-n", 6, "--json-schema", SCHEMA, stdin=b"Hi\n")
    assert (done.returncode, "cut short" in done.stderr, "--max-tokens" in done.stderr) == (3, True, True)


def test_results_of_the_first_release_stay_valid_though_more_of_a_row_is_now_read(batch, tmp_path):
    """That release passed over `custom_id`, columns in a template and the profile's grammar."""
    command = (
        *batch,
        "in.jsonl",
        "-o",
        "out.jsonl",
        "-P",
        "commit-message",
        "-n",
        3,
        "--prompt-template",
        "{input} {rating}",
    )
    (tmp_path / "in.jsonl").write_text(lines({"prompt": "Hi"}))
    json_of(*command, "--grammar", "")
    (old,) = results(tmp_path / "out.jsonl")
    (tmp_path / "out.jsonl").write_text(
        lines({name: old[name] for name in old if name not in ("tool_calls", "max_tokens")})
    )
    (tmp_path / "in.jsonl").write_text(
        lines({"prompt": "Hi", "custom_id": "a", "rating": 5}, {"prompt": "Ho", "rating": 1})
    )
    assert json_of(*command) == {"rows": 2, "kept": 1, "answered": 1, "failed": 0, "cut": 2}


def test_columns_with_odd_names_stay_the_users_own(tmp_path):
    table = '"Price\n(net)",2024 total,Why?,system,tools\n1,2,Rust,Linux,"hammer, saw"\n'
    (row,) = rows_of(tmp_path, "r.csv", table, template="{2024 total} {Why?} on {system} {3}")
    assert (row.prompt, row.system, row.error) == ("2 Rust on Linux {3}", None, "")
    assert "tools" not in row.options


def test_a_template_must_not_drop_the_column(tmp_path):
    first = rows_of(tmp_path, "r.csv", REVIEWS, column="text", template="Rate {sku}")[0]
    assert "leaves out the column text" in first.error


def test_a_row_with_a_prompt_keeps_its_number_as_its_id(tmp_path):
    assert rows_of(tmp_path, "r.jsonl", lines({"prompt": "Hi", "question_id": 81}))[0].id == 1


def test_the_table_of_a_finished_batch_does_not_replace_another_file(batch, tmp_path):
    (tmp_path / "p.txt").write_text("Hi\n")
    (tmp_path / "mine.csv").write_text("prompt,answer\nHi,42\n")
    json_of(*batch, "p.txt", "-n", 2, "-o", "out.jsonl")
    assert_refused(
        draftline(*batch, "p.txt", "-n", 2, "-o", "out.jsonl", "--table", "mine.csv"),
        "mine.csv is not from this batch",
    )
    assert (tmp_path / "mine.csv").read_text() == "prompt,answer\nHi,42\n"


def test_a_table_is_rewritten_until_somebody_edits_it(batch, tmp_path):
    command, table = (*batch, "p.txt", "-n", 2, "--table", "t.csv"), tmp_path / "t.csv"
    for prompts in ("Hi\n", "Hi\nHo\n"):
        (tmp_path / "p.txt").write_text(prompts)
        json_of(*command)
    table.write_bytes(edited := table.read_bytes().replace(b"Ho,", b"My note,"))
    assert_refused(draftline(*command), "edited")
    assert (b"My note" in edited, table.read_bytes()) == (True, edited)
    table.unlink()
    assert (json_of(*command)["kept"], b"Ho," in table.read_bytes()) == (2, True)


@pytest.mark.parametrize(
    "number", ["-1.200,50", "-1,200.50", "+1'200.5", "-1 200,50 €", "-$5", "-3%", "-1e-3"]
)
def test_a_number_of_any_country_is_no_formula(number):
    assert [csv_cell(text, ";") for text in (number, f"{number}+A1")] == [number, f"'{number}+A1"]


def test_a_column_named_system_never_replaces_s_in_silence(batch, tmp_path):
    (tmp_path / "r.csv").write_text("prompt,System\nHi,Linux\n")
    assert_refused(draftline(*batch, "r.csv", "-o", "o.jsonl", "-s", "Be brief."), "System", "-s")


def test_a_call_that_is_cut_short_before_its_name_gives_status_3(batch):
    tools = ("--tools", '[{"name": "clock"}]', "--tool-choice", "required")
    assert draftline(*batch, "-", "-o", "o.jsonl", "-n", 4, *tools, stdin=b"Hi").returncode == 3
