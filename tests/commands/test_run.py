"""`draftline run`, as a process."""

import shlex
import signal
import subprocess
import sys

import pytest

from draftline import Engine
from draftline.commands.chat import store
from tests.rigs import tiny
from tests.rigs.process import DRAFTLINE, SECONDS, assert_refused, draftline, json_of, on_terminal

FIELDS = (
    *("text", "tokens", "finish_reason", "seed", "strategy", "accept", "kernels", "prompt_tokens"),
    *("cached_tokens", "generated_tokens", "repeatable", "rounds", "drafted", "accepted", "prompt_seconds"),
    *("decode_seconds", "tokens_per_second", "drafters", "changed", "thinking", "tool_calls"),
)


@pytest.fixture(scope="module")
def engine(main_gguf, draft_gguf, kernels):
    with Engine(model=main_gguf, draft=draft_gguf, ctx_size=1024, threads=1) as engine:
        yield engine


@pytest.fixture
def run(main_gguf, draft_gguf, kernels):
    return ("run", "-m", str(main_gguf), "-md", str(draft_gguf), "--seed", "3", "-t", "1")


def test_the_answer_is_on_standard_output_and_one_line_on_standard_error(run, engine):
    expected = engine.generate("Hi there", seed=3, max_tokens=30, strategy="fixed")
    done = draftline(*run, "Hi", "there", "-n", 30, "--strategy", "fixed")
    assert (done.returncode, done.stdout) == (0, expected.text + "\n")
    (summary,) = done.stderr.splitlines()
    assert f"tokens/s, drafted {expected.drafted}, accepted {expected.accepted} (" in summary
    assert "\x1b" not in summary
    assert draftline(*run, "Hi", "-n", 2, "--no-stats").stderr == ""


def test_json_has_every_field(run):
    reply = json_of(*run, "Hi", "-n", 30)
    assert sorted(reply) == sorted([*FIELDS, "draft_status", "draft_reason"])
    assert [reply[name] for name in FIELDS[2:7]] == ["length", 3, "auto", "exact", True]
    assert reply["generated_tokens"] == len(reply["tokens"]) == 1 + reply["rounds"] + reply["accepted"]
    assert reply["tokens_per_second"] == pytest.approx(29 / reply["decode_seconds"])


def test_piped_input_comes_first_then_the_file_then_the_prompt(run, engine, tmp_path):
    (tmp_path / "p.txt").write_bytes("é\r\ntwo\r\n".encode("utf-16"))
    reply = json_of(*run, "-p", "three", "-f", tmp_path / "p.txt", "-n", 9, stdin=b"one\n")
    expected = engine.generate("one\n\né\ntwo\n\nthree", seed=3, max_tokens=9)
    assert (reply["tokens"], reply["prompt_tokens"]) == (expected.tokens, expected.prompt_tokens)


def test_a_named_encoding_serves_pipes_and_files_and_leaves_unicode_alone(run, engine, tmp_path):
    (old := tmp_path / "old.txt").write_text("Şişli", encoding="cp1254")
    (new := tmp_path / "new.txt").write_text("Şişli", encoding="utf-8")
    piped = "Doğu".encode("cp1254")
    assert_refused(draftline(*run, "-f", old), "old.txt", "--encoding")
    assert_refused(draftline(*run, stdin=piped), "Standard input", "--encoding")
    expected = engine.generate("Doğu\n\nŞişli", seed=3, max_tokens=9).tokens
    for file in (old, new):
        assert json_of(*run, "-f", file, "-n", 9, "--encoding", "cp1254", stdin=piped)["tokens"] == expected


@pytest.mark.parametrize(
    ("options", "status"),
    [
        (["-n", 5, "--json-schema", '{"const": "a long text"}'], 3),
        (["-n", 5, "--grammar", "root ::= [a-z]{30}"], 3),
        (["-c", 32, "--grammar", "root ::= [a-z]{30}", "--json"], 3),
        (["-n", 5, "--tools", '[{"name": "f"}]', "--tool-choice", "required", "--json"], 3),
        (["-n", 5, "-x"], 3),
        (["-n", 5], 0),
    ],
    ids=["schema", "grammar", "context", "call", "code", "prose"],
)
def test_an_answer_that_is_cut_off_and_of_no_use_has_status_3(run, options, status):
    done = draftline(*run, "Hi", *options, "--no-stats")
    assert (done.returncode, bool(done.stdout), "Note: " in done.stderr) == (status, True, bool(status))


def test_stop_is_repeatable(run, engine):
    text = engine.generate("Hi", seed=3, max_tokens=60).text
    stop = next(letter for letter in text[10:] if letter.isascii() and letter.isalpha())
    reply = json_of(*run, "Hi", "--stop", stop, "--stop", "never said")
    assert (reply["text"], reply["finish_reason"]) == (text[: text.index(stop)], "stop")


def test_a_backslash_n_stops_at_a_line_break(run):
    assert json_of(*run, "Hi", "--grammar", r'root ::= "one\ntwo"', "--stop", "\\n")["text"] == "one"


def test_values_and_prompts_may_start_with_a_dash(run):
    done = draftline(*run, "-n2", "-s", "-seed", "--presence-penalty", "-1", "-f", "-", "--", "- an item")
    assert (done.returncode, done.stderr[:9]) == (0, "2 tokens,")


def test_closed_outputs(run):
    def closing(redirection):
        return draftline(*run, "Hi", "-n", 9, program=("sh", "-c", f'"$0" "$@" {redirection}', DRAFTLINE))

    assert_refused(closing(">&-"), "Standard output is closed")
    assert closing("2>&-").stdout == closing("").stdout != ""


def test_a_profile_can_hold_a_whole_run(tmp_path, main_gguf, engine):
    (tmp_path / "m.gguf").symlink_to(main_gguf)
    (tmp_path / "p.toml").write_text('model = "m.gguf"\nprompt = "Hi"\nseed = 3\nmax-tokens = 9\njson = true')
    done = draftline("run", "-P", tmp_path / "p.toml")
    assert f'"tokens": {engine.generate("Hi", seed=3, max_tokens=9).tokens}' in done.stdout


def test_the_command_line_of_the_article(tmp_path, main_gguf, kernels):
    for name in ("Meta-Llama-3.1-8B-Instruct-Q8_0.gguf", "Llama-3.2-1B-Instruct-Q8_0.gguf"):
        (tmp_path / name).symlink_to(main_gguf)
    line = shlex.split(
        "run -m Meta-Llama-3.1-8B-Instruct-Q8_0.gguf -md Llama-3.2-1B-Instruct-Q8_0.gguf "
        '-c 4096 -cd 4096 -ngl 99 -ngld 99 --draft-max 16 --draft-min 4 -n 128 -p "..."'
    )
    done = draftline(*line, cwd=tmp_path)
    # After the first token, seven rounds of 17 and one of 8.
    assert "128 tokens" in done.stderr
    assert "drafted 119, accepted 119" in done.stderr
    assert done.stderr.count("no GPU") == 1
    # With 4 tokens left there is room for a draft of 3, which is too short to verify.
    reply = json_of(*line, "-n", 22, cwd=tmp_path)
    assert (reply["drafted"], reply["rounds"]) == (16, 5)


def test_aliases(run):
    aliased = json_of(*run, "Hi", "-n", 20, "--spec-draft-n-max", 2, "--draft-min-probability", 0.4)
    named = json_of(*run, "Hi", "-n", 20, "--draft-max", 2, "--draft-p-min", 0.4)
    assert aliased["drafted"] == named["drafted"] < json_of(*run, "Hi", "-n", 20, "--draft-max", 4)["drafted"]


def test_show_drafts_marks_a_copy_on_standard_error_and_leaves_a_pipe_alone(run):
    asked = (*run, "Hi", "-n", 30, "--draft-max", 4)
    reply, done = json_of(*asked), draftline(*asked, "--show-drafts", "--no-stats")
    assert done.stdout == reply["text"] + "\n"
    copy, legend = done.stderr.removesuffix("\n").rsplit("\n", 1)
    assert copy.count("[") > reply["text"].count("[")
    assert (
        f"main model {30 - reply['accepted']}, [draft model] {reply['accepted']} of {reply['drafted']}"
        in legend
    )


def test_show_drafts_colours_the_answer_on_a_terminal(run, monkeypatch):
    asked = (*run, "Hi", "-n", 30, "--draft-max", 4, "--show-drafts")
    answer, legend = on_terminal(*asked)[1].split("Tokens from: ")
    assert ("\x1b[32m" in answer, "\x1b[32mdraft model" in legend) == (True, True)
    monkeypatch.setenv("NO_COLOR", "1")
    shown = on_terminal(*asked)[1]
    assert ("\x1b[32m" in shown, "[draft model]" in shown) == (False, True)


def test_thinking_is_dim_on_a_terminal_out_of_a_pipe_and_apart_in_json(run, engine, tmp_path):
    (tmp_path / "t.jinja").write_text("{{ messages[0].content }}<think>")
    asked = (*run, "Hi", "-n", 9, "--chat-template", tmp_path / "t.jinja")
    reply, done = json_of(*asked), draftline(*asked)
    expected = engine.generate("Hi<think>", raw=True, seed=3, max_tokens=9).text
    assert (reply["thinking"], reply["text"], done.stdout) == (expected.strip(), "", "")
    assert "still thinking" in done.stderr
    assert "\x1b[2m" in on_terminal(*asked, "--no-stats")[1]
    assert json_of(*asked, "--no-think")["thinking"] == ""


def test_lenient_output_is_labelled(run):
    lenient = (*run, "Hi", "-n", 30, "--accept", "lenient", "--lenience", 1, "--draft-max", 4)
    assert "text changed by --accept lenient" in draftline(*lenient).stderr
    reply = json_of(*lenient)
    assert (reply["changed"], reply["accepted"]) == (True, reply["drafted"])


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("Hi -m absent.gguf", ["absent.gguf", "does not exist"]),
        ("Hi -md absent.gguf", ["absent.gguf"]),
        ("Hi --lenience 0.2", ["--accept lenient"]),
        ("Hi --drafters magic", ["--drafters", "model, repeats, phrases"]),
        ("Hi --drafters model -md none", ["nothing to draft with"]),
        ("Hi -P nope", ["no profile named 'nope'", "smollm2"]),
        ("Hi -P [bold]x.toml", ["[bold]x.toml", "cannot be read"]),
        ("Hi --top-p 1.5", ["--top-p", "from 0 to 1"]),
        ("Hi --temp nan", ["--temp", "a number"]),
        ("Hi --draft-max 256", ["--draft-max", "to 255"]),
        ("Hi --draft-min 5", ["--draft-min 5", "--draft-max 4"]),
        ("Hi --encoding klingon", ["--encoding", "cp1252"]),
        ("Hi --encoding hex", ["--encoding", "cp1252"]),
        ("Hi -t 0", ["--threads"]),
        ("Hi -n many", ["--max-tokens", "whole number"]),
        ("Hi --strategy best", ["fixed or off"]),
        ("Hi --stop ''", ["--stop", "not empty"]),
        ("Hi --raw -s Obey", ["--raw", "system"]),
        ("Hi --tempreature 1", ["--tempreature", "--temperature"]),
        ("Hi -n", ["-n", "--help"]),
        ("Hi -p Hi", ["twice"]),
        ("-f a.txt -f b.txt", ["a.txt", "cannot be read"]),
        ("Hi -seed 5", ["-seed", "did you mean --seed"]),
        ("'- a list item'", ["put -- before"]),
        ("Hi -P ~nobody-here/x.toml", ["cannot be read"]),
        ("-f absent.txt", ["absent.txt"]),
        ("", ["prompt is empty"]),
        ("' '", ["prompt is empty"]),
        ("--raw -c 8 abcdefghi", ["10 tokens", "holds 8", "--ctx-size"]),
    ],
)
def test_bad_input_gets_one_sentence_and_status_2(run, arguments, words):
    assert_refused(draftline(*run, *shlex.split(arguments)), *words)


def test_a_model_that_would_abort_llama_cpp_gets_one_sentence_too(tmp_path):
    path = tiny.write_gguf(tmp_path / "m.gguf", edit=lambda writer: writer.add_block_count(100_000))
    assert_refused(draftline("run", "Hi", "-m", path, "-c", 64, "--kernels", "off"), "cannot load", "m.gguf")


def test_too_much_piped_input_is_refused(run):
    assert_refused(draftline(*run, stdin=b"a" * 2**25), "Standard input", "16 MiB")


def test_a_traceback_appears_only_when_verbose(run):
    assert "Traceback" in draftline(*run, "Hi", "-m", "absent.gguf", "-v").stderr


def test_a_full_context_is_said(run):
    assert "context is full" in draftline(*run, "Hi", "-c", 40).stderr


def started(*command):
    def heed_ctrl_c():  # A test run that was started in the background passes on its deafness to it.
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    pipe = subprocess.PIPE
    return subprocess.Popen(
        [DRAFTLINE, *command], stdin=pipe, stdout=pipe, stderr=pipe, preexec_fn=heed_ctrl_c
    )


def test_a_slow_pipe_gets_a_note_and_loses_nothing(run, engine):
    with started(*run, "Hi", "-n", "1", "--json") as child:
        assert b"Waiting for standard input" in child.stderr.readline()
        output, _ = child.communicate(b"late", SECONDS)
    expected = len(engine.tokenize("late\n\nHi"))
    assert f'"prompt_tokens": {expected},'.encode() in output


@pytest.mark.parametrize(("stop", "status"), [("interrupt", 130), ("close", 1)])
def test_stopping_in_mid_answer_leaves_no_traceback(run, stop, status):
    with started(*run, "Hi") as child:
        child.stdin.close()
        assert child.stdout.read(1)
        child.send_signal(signal.SIGINT) if stop == "interrupt" else child.stdout.close()
        assert (child.wait(SECONDS), child.stderr.read()) == (status, b"")


def test_a_terminal_does_not_get_the_control_characters_of_a_model(run):
    status, shown = on_terminal(*run, "Hi", "--grammar", r'root ::= "a\x1b[2J\x07b"')
    assert (status, "a␛[2J␇b" in shown, "\a" in shown) == (0, True, False)


def test_help_loads_nothing_heavy():
    done = draftline("run", "--help", program=(sys.executable, "-X", "importtime", "-m", "draftline"))
    assert (
        done.stdout.index("Drafting:") < done.stdout.index("--draft-p-min,") < done.stdout.index("Sampling:")
    )
    assert not [name for name in ("llama_cpp", "numpy", "huggingface_hub", "pygments") if name in done.stderr]


def test_log_probabilities_come_in_json_only(run):
    assert_refused(draftline(*run, "Hi", "--logprobs", 2), "--json")
    reply = json_of(*run, "Hi", "-n", 5, "--logprobs", 2)
    assert [(entry["id"], len(entry["top"])) for entry in reply["logprobs"]] == [
        (token, 2) for token in reply["tokens"]
    ]


def test_an_answer_that_was_interrupted_is_what_continue_goes_on_from(run):
    command = [DRAFTLINE, *run, "Interrupted", "-c", "2000"]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE) as child:
        child.stdout.read(1)
        child.terminate()
    assert store.read(store.last_answer()).conversation.messages[0]["content"] == "Interrupted"
