"""A warm command gives what a command on its own gives."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time

import pytest

from draftline.engine.reply import Piece
from draftline.errors import RunError
from draftline.storage import folders, sockets
from draftline.warm.stream import _after
from tests.rigs import tiny
from tests.rigs.process import DRAFTLINE, assert_refused, draftline, json_of
from tests.rigs.terminal import Terminal

ALONE = ("--keep-alive", 0)
ENDLESS = ("--grammar", "root ::= [a-z]{1900}", "--strategy", "off")


def seen(done):
    untimed = re.sub(
        r'[\d.]+ tokens/s|"(\w+_seconds|tokens_per_second|cached_tokens)": [\d.e-]+',
        "",
        done.stdout + done.stderr,
    )
    return done.returncode, untimed


def started(*arguments):
    command = [DRAFTLINE, *map(str, arguments)]
    return subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE)


def test_text_json_notes_and_status_are_those_of_a_command_on_its_own(run, warm, tmp_path):
    (tmp_path / "words.gbnf").write_text("root ::= [a-z]{40}")
    (tmp_path / "bad.gbnf").write_text("root ::= missing")
    (tmp_path / "chat.jinja").write_text("{% for m in messages %}<{{ m.content }}>{% endfor %}\n")
    fixed = (
        *run,
        "--draft-max",
        3,
        "-c",
        3000,
    )  # That context is longer than the model's, which gets a note.
    cases = [
        ("Hi", "-n", 20, "--json", "--logprobs", 2, "-s", "Be brief.", "--temp", 1.5),
        ("Hi", "-n", 20, "--think", "--show-drafts"),
        ("Hi", "-n", 20, "--accept", "rejection"),
        ("Hi", "-n", 5, "--grammar", "words.gbnf", "--chat-template", "chat.jinja"),
        ("Hi", "--grammar", "bad.gbnf"),
        ("Hi", "--chat-template", "chatml"),
        ("Hi", "-n", 9, "--prediction", "words.gbnf", "--json"),
        ("Hi", "-n", 9, "--strategy", "off", "--json"),
        ("long " * 3000,),
    ]
    alone = [seen(draftline(*fixed, *case, *ALONE, cwd=tmp_path)) for case in cases]
    assert {status for status, _ in alone} == {0, 2, 3}
    assert not warm.pids()
    for _ in range(2):
        assert [seen(draftline(*fixed, *case, cwd=tmp_path)) for case in cases] == alone
    assert len(warm.rows()) == 1


def test_a_client_imports_nothing_slow(run, tmp_path):
    (tmp_path / "a.txt").write_text("Some text.")
    ask = (*run, "Hi", "-n", 3, "-f", tmp_path / "a.txt", "--no-think", "--stop", "x")
    done = draftline(*ask, program=(sys.executable, "-X", "importtime", "-m", "draftline"))
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert (done.returncode, "draftline.warm.client" in imported) == (0, True)
    assert not imported & {"numpy", "pydantic", "pydantic_core", "llama_cpp", "huggingface_hub", "asyncio"}


def test_a_file_that_only_the_command_can_open_is_read_by_it(run):
    script = f"{DRAFTLINE} {' '.join(map(str, run))} Hi --grammar <(echo 'root ::= \"piped\"')"
    assert draftline("-c", script, program=("bash",)).stdout == "piped\n"


def test_a_relative_path_means_the_commands_own_folder(warm, tmp_path, main_gguf, draft_gguf):
    texts = []
    for name, model in (("a", main_gguf), ("b", tiny.write_gguf(tmp_path / "other.gguf", noise=1))):
        (tmp_path / name).mkdir()
        shutil.copy(model, tmp_path / name / "m.gguf")
        ask = ("run", "Hi", "-m", "m.gguf", "-n", 20, "--temp", 0)
        texts.append(json_of(*ask, cwd=tmp_path / name)["tokens"])
        assert texts[-1] == json_of(*ask, *ALONE, cwd=tmp_path / name)["tokens"]
    assert texts[0] != texts[1]
    assert (len(warm.rows()), len(warm.pids())) == (2, 1)


@pytest.mark.parametrize("change", [shutil.copyfile, os.replace])
def test_a_changed_model_is_loaded_again(warm, own_model, tmp_path, change):
    ask = ("run", "Hi", "-m", own_model, "-n", 20, "--temp", 0)
    before = json_of(*ask)["tokens"]
    change(tiny.write_gguf(tmp_path / "other.gguf", noise=1), own_model)
    assert before != json_of(*ask)["tokens"] == json_of(*ask, *ALONE)["tokens"]
    assert len(warm.rows()) == 1


def test_other_load_options_get_a_load_of_their_own(run, warm):
    assert json_of(*run, "Hi", "-n", 2)["kernels"]
    assert not json_of(*run, "Hi", "-n", 2, "--kernels", "off")["kernels"]
    assert_refused(draftline(*run, "long " * 50, "-c", 64), "64")
    assert (len(warm.rows()), len(warm.pids())) == (3, 1)


def test_a_prompt_is_reused_unless_it_is_not_to_be_kept(run, warm):
    def cached(prompt, *options):
        return json_of(*run, prompt * 20, "-n", 1, *options)["cached_tokens"] > 100

    assert [cached("public "), cached("public "), cached("public ", "--no-prompt-cache")] == [
        False,
        True,
        False,
    ]
    assert [cached("secret ", "--no-save"), cached("secret ")] == [False, False]
    assert len(warm.rows()) == 1


def test_a_chat_is_the_same_and_holds_its_model_while_it_is_open(run, warm):
    chat = ("chat", *run[1:], "-n", 8, "--grammar", "root ::= [a-z]{8}")
    lines = b"Hi\n/set temp 0\n/system Be brief.\nMore\n/set top-k\n"
    assert draftline(*chat, stdin=lines).stdout == draftline(*chat, *ALONE, stdin=lines).stdout != ""
    with Terminal(*chat, "--keep-alive", 0.01) as terminal:
        assert "8 tokens" in terminal.enter("Hi\r") or "9 tokens" in terminal.text
        time.sleep(0.6)
        assert [row["seconds_left"] for row in warm.rows()] == [None]
        assert draftline("stop").returncode == 0
        assert "does without the background process" in terminal.enter("More\r")
        assert terminal.text.count("tokens/s") == 2


def test_ctrl_c_stops_the_answer_and_keeps_what_was_shown(run, warm):
    with started(*run, "Hi", *ENDLESS) as command:
        command.stdout.read(1)
        command.send_signal(signal.SIGINT)
        assert (command.wait(), command.stderr.read()) == (130, b"")
    warm.until(lambda: warm.rows()[0]["seconds_left"])
    assert json.loads(folders.data("last-answer.json").read_text())["messages"][-1]["content"]


def test_ctrl_c_in_a_chat_stops_one_reply_and_keeps_the_model_and_what_it_has_read(own_model, warm):
    with Terminal("chat", "-m", own_model, "-t", 1, "--no-save", *ENDLESS) as terminal:
        terminal.enter()
        terminal.type("Hi\r")
        terminal.wait_until(lambda: re.search("[a-z]{20}", terminal.text.partition(">>>")[2]))
        terminal.type("\x03")
        terminal.wait_until(lambda: "Stopped." in terminal.text)
        own_model.unlink()
        terminal.enter("/set max-tokens 5\r")
        assert "5 tokens" in terminal.enter("More\r")
        assert int(re.search(r"(\d+) of them cached", terminal.enter("/stats\r"))[1]) > 20
        assert "does without" not in terminal.text


def test_a_draft_that_a_chat_asks_for_later_reaches_no_command_without_one(run, main_gguf):
    done = draftline(
        "chat", *run[1:], "--strategy", "off", "-n", 9, "--json", stdin=b"Hi\n/set strategy fixed\nHi\n"
    )
    assert [json.loads(line)["draft_status"] for line in done.stdout.splitlines()] == ["none", "used"]
    alone = json_of("run", "Hi", "-m", main_gguf, "-md", "none", "-t", 1, "-n", 9, "--strategy", "fixed")
    assert (alone["draft_status"], "model" in alone["drafters"]) == ("none", False)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_an_answer_goes_on_if_the_process_is_lost_in_its_middle(main_gguf, warm, number):
    with started("run", "-m", main_gguf, "-md", "none", "-t", 1, "Hi", *ENDLESS, "-n", 700) as command:
        first = os.read(command.stdout.fileno(), 1)
        pid = warm.signal(number)
        rest, said = command.communicate()
    assert (command.returncode, b"does without the background process" in said) == (3, True)
    seed = re.search(rb"seed (\d+)", said)[1].decode()
    alone = draftline("run", "-m", main_gguf, "-t", 1, "Hi", *ENDLESS, "-n", 700, "--seed", seed, *ALONE)
    assert (first + rest).decode() == alone.stdout
    warm.until(lambda: warm.has_ended(pid))


def test_an_answer_that_comes_out_otherwise_the_second_time_is_an_error():
    def rest(given, *texts):
        return "".join(piece.text for piece in _after(given, (Piece(text, None) for text in texts)))

    assert rest("abc", "a", "bcd", "e") == "de"
    for texts in (("a", "x", "cd"), ("ab",)):
        with pytest.raises(RunError, match="cannot be repeated"):
            rest("abc", *texts)


def test_the_command_itself_downloads(hub, warm, main_gguf):
    hub.add("o/m", {"m-Q8_0.gguf": main_gguf})
    done = draftline("run", "Hi", "-n", 2, "-m", "o/m", "-md", "none", "--no-stats")
    assert (done.returncode, "Note" in done.stderr) == (0, False), done.stderr
    assert [row["model"] for row in warm.rows()] == ["o/m"]
    assert draftline("models", "rm", "o/m", "-y").returncode == 0
    assert not any(sockets.ask_all("ps"))
