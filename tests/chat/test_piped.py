"""`draftline chat` through a pipe: turns, commands and files."""

import io
import json
import re
import stat
import subprocess
from itertools import pairwise

import pytest

from draftline.commands.chat import store
from draftline.commands.chat.conversation import Conversation
from draftline.settings.schema import Settings
from tests.rigs import tiny
from tests.rigs.process import DRAFTLINE, assert_refused, draftline, json_of


def replies(*arguments, lines):
    """The exit status is 3 if there is a reply, as the limit cuts the grammar short."""
    done = draftline(*arguments, "--json", stdin="".join(f"{line}\r\n" for line in lines).encode())
    assert done.returncode == (3 if done.stdout else 0), done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()], done.stderr


def contents(one):
    return [message["content"] for message in one["messages"]]


def test_a_chat_is_the_same_without_drafts_and_after_a_break_and_reads_only_what_is_new(chat):
    lines = ["one", "", "two", "three", "four", "five"]
    whole, _ = replies(*chat, "-s", "Be kind", lines=lines)
    plain, _ = replies(*chat, "-s", "Be kind", "--strategy", "off", lines=lines)
    first, _ = replies(*chat, "-s", "Be kind", lines=lines[:3])
    rest, _ = replies("chat", "--continue", lines=lines[3:])
    texts = [[reply["text"] for reply in some] for some in (whole, plain, first + rest)]
    assert texts[0] == texts[1] == texts[2]
    assert len(set(texts[0])) == 5
    for earlier, later in pairwise(whole):
        assert later["cached_tokens"] >= earlier["prompt_tokens"] + earlier["generated_tokens"] - 1


def test_each_turn_is_saved_for_its_owner_alone(chat, data, saved):
    done = draftline(*chat, "-s", "Be kind", stdin=b"Hi\nMore")
    one, two = done.stdout.splitlines()
    (only,) = saved()
    assert (only["version"], contents(only)) == (1, ["Be kind", "Hi", one, "More", two])
    assert [message["role"] for message in only["messages"]] == ["system", *["user", "assistant"] * 2]
    assert [stat.S_IMODE(path.stat().st_mode) for path in data.glob("chats/*")] == [0o600]


def test_no_save_keeps_nothing(chat, data):
    assert len(replies(*chat, "--no-save", lines=["Hi", "/clear", "Hi"])[0]) == 2
    assert not data.exists()
    assert_refused(draftline(*chat, "--continue"), "no chat to continue")


def test_undo_retry_and_clear(chat, saved):
    got, _ = replies(*chat, lines=["a", "b", "/undo", "b", "/retry", "/clear", "a", "/exit", "never"])
    a, b, again, retried, fresh = (reply["text"] for reply in got)
    assert (again, fresh) == (b, a)
    assert retried != b
    assert list(map(contents, saved())) == [["a", a, "b", retried], ["a", a]]


def test_set_and_system_hold_from_the_next_turn_and_are_resumed(chat, saved):
    lines = [
        "/set draft_max = 2",
        "/set max-tokens 5",
        "/system Be kind",
        "a",
        "/set strategy default",
        "/stats",
    ]
    (reply,), said = replies(*chat, lines=lines)
    assert (reply["strategy"], reply["generated_tokens"], contents(saved()[0])[0]) == ("fixed", 5, "Be kind")
    assert 'strategy = "fixed"\ndraft-max = 2' in said
    assert f"Context: {reply['prompt_tokens'] + 5} of 2,048 tokens" in said
    (reply,), _ = replies("chat", "--continue", "--seed", 9, lines=["b"])
    assert (reply["strategy"], reply["generated_tokens"], reply["seed"], len(saved())) == ("auto", 5, 9, 1)


def test_a_file_goes_before_the_next_message_and_a_path_is_no_command(chat, saved, tmp_path):
    (tmp_path / "my notes.txt").write_text("é\r\n/two\r\n", encoding="utf-16")
    replies(*chat, lines=[f"/file {tmp_path}/my notes.txt", "Sum up", "/etc/hosts is what?", "//help me"])
    assert contents(saved()[0])[::2] == ["é\n/two\n\nSum up", "/etc/hosts is what?", "/help me"]


def test_save_and_load(chat, data):
    (_, expected), _ = replies(*chat, "-s", "Be kind", lines=["a", "/save mine", "/save mine", "b"])
    before = (data / "saved" / "mine.json").read_text()
    (reply,), said = replies(*chat, "--seed", 8, lines=["/load", "/load mine", "b"])
    assert (reply["text"], "[mine] a" in said) == (expected["text"], True)
    assert_refused(draftline(*chat, stdin=b"/save mine"), "something other than this chat")
    assert (data / "saved" / "mine.json").read_text() == before


def test_save_keeps_a_chat_that_has_only_a_system_prompt(chat, data):
    replies(*chat, "-s", "Hard won", lines=["/save mine"])
    before = (data / "saved" / "mine.json").read_text()
    assert_refused(draftline(*chat, stdin=b"/save mine"), "something other than this chat")
    assert (data / "saved" / "mine.json").read_text() == before
    replies(*chat, lines=["/load mine", "a", "/save mine"])


def test_save_keeps_a_turn_that_the_chat_has_gained_elsewhere(chat, data):
    with subprocess.Popen(
        [DRAFTLINE, *map(str, chat)], **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    ) as first:
        print("a\n/save mine", file=(keys := io.TextIOWrapper(first.stdin)), flush=True)
        while b"Saved as" not in first.stderr.readline():
            assert first.poll() is None
        replies(*chat, lines=["/load mine", "elsewhere", "/save mine"])
        print("/save mine", file=keys, flush=True)
        assert b"something other than this chat" in first.communicate()[1]
    assert contents(json.loads((data / "saved" / "mine.json").read_text()))[::2] == ["a", "elsewhere"]


@pytest.mark.parametrize(
    "text",
    [
        '{"title": "Mine", "messages": [{"role": "user", "content": "a"}]}',
        '[{"role": "user", "content": "a", "name": "Jo"}]',
    ],
)
def test_save_keeps_the_keys_of_another_program(chat, tmp_path, text):
    (path := tmp_path / "theirs.json").write_text(text)
    done = draftline(*chat, stdin=f"/load {path}\n/save {path}".encode())
    assert (done.returncode, "keys that draftline would drop" in done.stderr, path.read_text()) == (
        2,
        True,
        text,
    )


def test_run_goes_on_from_the_latest_answer_or_chat_and_says_which(chat, saved, data):
    def run(*arguments):
        (reply,), said = replies("run", *arguments, lines=[])
        return reply["tokens"], said

    assert_refused(draftline("run", *chat[1:], "--continue", "a"), "no answer or chat")
    whole, _ = replies(*chat, "--no-save", "-s", "Be kind", lines=["a", "b", "c"])
    parts = [run(*chat[1:], "-s", "Be kind", "a"), run("--continue", "b")]
    run(*chat[1:], "--no-save", "forgotten")
    assert_refused(draftline("run", *chat[1:], "failed", "-m", "absent.gguf"))
    parts.append(run("--continue", "c"))
    assert [tokens for tokens, _ in parts] == [reply["tokens"] for reply in whole]
    assert re.match(r'Continuing the conversation of \d{4}-.*, which last asked "b"\.\n', parts[-1][1])
    assert (saved(), stat.S_IMODE((data / "last-answer.json").stat().st_mode)) == ([], 0o600)
    replies(*chat, lines=["x"])
    assert 'last asked "x"' in run("--continue", "y")[1]
    assert [contents(one)[::2] for one in saved()] == [["x", "y"]]


def test_each_reply_is_judged_by_the_settings_that_it_had(chat):
    assert draftline(*chat, stdin=b"a\n/set grammar default\nb").returncode == 3
    assert draftline(*chat, "--grammar", "", stdin=b'a\n/set grammar root ::= "b"\nb').returncode == 0


def test_a_named_encoding_serves_messages_and_files(chat, saved, tmp_path):
    (tmp_path / "a.txt").write_text("Győr", encoding="cp1250")
    (tmp_path / "b.txt").write_text("Pécs", encoding="utf-8")
    lines = f"/file {tmp_path}/a.txt\n/file {tmp_path}/b.txt\nŐsz?".encode("cp1250")
    assert_refused(draftline(*chat, stdin=lines), "--encoding")
    draftline(*chat, "-f", tmp_path / "a.txt", "--encoding", "cp1250", stdin=lines)
    assert contents(saved()[0])[0] == "Győr\n\nGyőr\n\nPécs\n\nŐsz?"


def test_save_never_replaces_another_chat_that_began_the_same_way(chat, data):
    done = draftline(*chat, stdin=b"a\nb\n/save mine\n/undo\nc\n/save mine\n/clear\na\n/save mine")
    assert (done.returncode, "something other than this chat" in done.stderr) == (2, True)
    assert contents(json.loads((data / "saved" / "mine.json").read_text()))[::2] == ["a", "c"]


def test_a_version_1_file_and_bare_messages_open(tmp_path):
    messages = [
        {"role": "system", "content": "S"},
        {"role": "user", "content": "é"},
        {"role": "assistant", "content": ""},
    ]
    whole = {
        "version": 1,
        "settings": {"model": "a/b", "top-k": 3, "stop": ["x"]},
        "forgotten": 1,
        "messages": messages,
    }
    for data, forgotten, layer in [
        (whole, 1, {"model": "a/b", "top_k": 3, "stop": ("x",)}),
        (messages, 0, {}),
    ]:
        (tmp_path / "c.json").write_text(json.dumps(data), encoding="utf-8-sig")
        assert store.read(tmp_path / "c.json")[:2] == (
            Conversation(tuple(messages[1:]), forgotten),
            layer | {"system": "S"},
        )


def test_two_terminals_on_one_chat_lose_nothing(saved):
    start = Conversation().saying("user", "a")
    store.Autosave().write(start, Settings())
    both = [store.Autosave(store.latest()) for _ in range(2)]
    for autosave, text in zip(both, "bc", strict=True):
        autosave.write(start.saying("assistant", text), Settings())
    assert sorted(map(contents, saved())) == [["a", "b"], ["a", "c"]]


def test_a_chat_that_outgrows_its_context_forgets_the_oldest_turns_but_not_the_system_prompt(
    chat, saved, engine
):
    got, said = replies(*chat, "-c", 250, "-s", "Be kind", lines=[f"turn {n}" for n in range(9)])
    assert {reply["generated_tokens"] for reply in got} == {12}
    assert 1 <= said.count("no longer sees the oldest") <= 3
    (only,) = saved()
    system, *messages = only["messages"]
    assert (len(messages), only["forgotten"] > 0) == (18, True)
    assert got[-1]["prompt_tokens"] == len(engine.tokenize([system, *messages[only["forgotten"] : -1]]))


def test_a_folder_that_cannot_be_written_costs_a_note(chat, data):
    data.parent.mkdir()
    data.write_text("in the way")
    got, said = replies(*chat, lines=["a", "b"])
    assert (len(got), "could not be saved" in said) == (2, True)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("/hlep", ["did you mean /help"]),
        ("/undo", ["no turn yet"]),
        ("/clear the table", ["two slashes"]),
        ("/set temp hot", ["temperature", "a number"]),
        ("/set tempreature 1", ["did you mean temperature"]),
        ("/set ctx-size 9", ["cannot change", "--continue"]),
        ("/set grammar absent.gbnf", ["absent.gbnf"]),
        ("/file absent.txt", ["absent.txt"]),
        ("/load later.json", ["upgrade draftline"]),
        ("/load odd.json", ["lacks a role"]),
        ("x" * 3000, ["3,020 tokens", "2,048"]),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_line_gets_one_sentence(chat, tmp_path, line, words):
    (tmp_path / "later.json").write_text('{"version": 2}')
    (tmp_path / "odd.json").write_text('{"messages": [{"role": ["user"]}]}')
    assert_refused(draftline(*chat, stdin=line.encode(), cwd=tmp_path), *words)


def test_a_model_with_no_template_needs_one(tmp_path, kernels):
    asked = ("chat", "-n", 3, "-m", tiny.write_gguf(tmp_path / "m.gguf", template=None))
    assert_refused(draftline(*asked), "--chat-template")
    (tmp_path / "t.jinja").write_text(tiny.TEMPLATE)
    assert json_of(*asked, "--chat-template", tmp_path / "t.jinja", stdin=b"Hi")["generated_tokens"] == 3
