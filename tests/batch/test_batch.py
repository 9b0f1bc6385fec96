"""`draftline batch`, as a process."""

import fcntl
import json
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest

from draftline.batch import fingerprint
from draftline.batch.results import Results
from draftline.batch.rows import Row
from draftline.settings.schema import Settings
from tests.rigs.process import DRAFTLINE, SECONDS, assert_refused, draftline, json_of

INPUT, OUTPUT = Path("in.jsonl"), Path("out.jsonl")


@pytest.fixture
def batch(main_gguf, draft_gguf, kernels, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write("a", "b", "c")
    return ("batch", INPUT, "-o", OUTPUT, "-m", main_gguf, "-md", draft_gguf, "--seed", 3, "-n", 8)


def write(*rows):
    INPUT.write_text("".join(json.dumps(row) + "\n" for row in rows))


def results():
    return [json.loads(line) for line in OUTPUT.read_text().splitlines()]


def test_each_row_gets_the_answer_of_run_and_shared_prefixes_are_read_once(batch, engine):
    messages = [{"role": "user", "content": [{"type": "text", "text": "c"}]}]
    write({"id": "x", "prompt": "a"}, {"prompt": "b", "seed": 1}, {"messages": messages, "system": "Own"})
    done = draftline(*batch, "-s", "Shared", "--prompt-template", "Say {input}!")
    assert (done.returncode, done.stdout, "cannot set seed" in done.stderr) == (0, "", True)
    assert [(result["id"], result["tokens"]) for result in results()] == [
        (name, engine.generate(f"Say {text}!", system=system, seed=3, max_tokens=8).tokens)
        for name, text, system in [("x", "a", "Shared"), (2, "b", "Shared"), (3, "c", "Own")]
    ]
    assert results()[1]["cached_tokens"] > len("Shared Say ")


def test_a_bad_row_is_recorded_and_tried_again_in_its_place(batch):
    write("a", {"id": "z"}, "x" * 3000, "d")
    done = draftline(*batch)
    assert (done.returncode, "2 of 4 rows failed" in done.stderr) == (1, True)
    first = results()
    assert [(result["id"], result.get("error", "")[:18]) for result in first] == [
        (1, ""),
        ("z", "Line 2 has no prom"),
        (3, "Line 3: The prompt"),
        (4, ""),
    ]
    write("a", "b", "c", "d", "e")
    assert json_of(*batch) == {"rows": 5, "kept": 2, "answered": 3, "failed": 0, "cut": 5}
    assert [result["id"] for result in results() if "text" in result] == [1, 2, 3, 4, 5]
    assert results()[::3] == first[::3]
    assert sorted(path.name for path in Path().iterdir()) == [INPUT.name, OUTPUT.name]


@pytest.mark.parametrize("lost", [1, 2, 200, "all but three bytes"])
def test_a_line_cut_anywhere_is_made_good(batch, lost):
    write("a", "b")
    json_of(*batch)
    whole, expected = OUTPUT.read_bytes(), results()
    OUTPUT.write_bytes(whole[: -lost if isinstance(lost, int) else whole.index(b"\n") + 4])
    write("a", "b", "c")
    assert json_of(*batch)["kept"] == (2 if lost == 1 else 1)
    assert [result["id"] for result in results()] == [1, 2, 3]
    assert (results()[0], results()[1]["tokens"]) == (expected[0], expected[1]["tokens"])


def test_a_killed_run_is_continued(batch):
    write(*map(str, range(150)))
    with subprocess.Popen([DRAFTLINE, *map(str, batch)], stderr=subprocess.DEVNULL) as child:
        deadline = time.monotonic() + SECONDS
        while not (OUTPUT.exists() and OUTPUT.stat().st_size) and time.monotonic() < deadline:
            time.sleep(0.005)
        child.kill()
    assert json_of(*batch)["kept"] > 0
    assert [result["id"] for result in results()] == list(range(1, 151))


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_a_run_that_is_stopped_while_it_tries_rows_again_keeps_their_answers(batch, how):
    write(*[{}] * 300, "last")
    draftline(*batch)
    write(*map(str, range(300)), "last")
    partial = Path(".out.jsonl.partial")
    command, heed = [DRAFTLINE, *map(str, batch)], lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, preexec_fn=heed) as child:
        while child.poll() is None and not (partial.exists() and partial.stat().st_size):
            time.sleep(0.005)
        child.send_signal(how)
    assert json_of(*batch)["kept"] > 1
    assert ([result["id"] for result in results() if "text" in result], partial.exists()) == (
        list(range(1, 302)),
        False,
    )


def test_a_larger_context_redoes_only_what_the_old_one_cut_short(batch):
    write("a", "b" * 15, "c" * 50)
    assert draftline(*batch, "-c", 40).returncode == 1
    assert json_of(*batch, "-c", 100) == {"rows": 3, "kept": 1, "answered": 2, "failed": 0, "cut": 3}


def test_an_answer_is_redone_only_where_there_is_more_room_and_never_replaced_by_less(batch):
    write("a" * 20)
    long = (*batch, "-n", 3000)
    json_of(*long, "-c", 200)
    before = OUTPUT.read_bytes()
    assert [json_of(*long, "-c", size)["kept"] for size in (32, 16, 200)] == [1, 1, 1]
    assert OUTPUT.read_bytes() == before
    assert [json_of(*long, "-c", 0)["kept"] for _ in range(2)] == [0, 1]
    assert results()[0]["prompt_tokens"] + results()[0]["generated_tokens"] == 2048


@pytest.mark.parametrize("sampling", [("--temp", 0), ()], ids=["greedy", "seeded"])
def test_rows_are_the_same_and_in_order_however_many_share_a_pass(batch, sampling):
    write(*(f"{'Start ' * (at % 3 * 12)}{at}" for at in range(40)))
    found = []
    for flags in ((), ("-np", 1), ("--parallel", 3)):
        json_of(*batch, *sampling, *flags, "--overwrite", "--logprobs", 1)
        found.append([(row["id"], row["tokens"], row["logprobs"], row["fingerprint"]) for row in results()])
    assert found[0] == found[1] == found[2]
    assert [row[0] for row in found[0]] == list(range(1, 41))


@pytest.mark.parametrize("endless", ["x", " ", '["x', "prompt,id\nx"], ids=["text", "blank", "JSON", "CSV"])
def test_an_endless_line_is_refused_before_it_fills_the_disk(batch, endless):
    command = [DRAFTLINE, "batch", "-", *map(str, batch[2:])]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, bufsize=0) as child:
        with pytest.raises(BrokenPipeError):  # noqa: PT012
            child.stdin.write(endless.encode())
            for _ in range(100):
                child.stdin.write(endless[-1].encode() * 2**20)
        assert (child.wait(), len(child.stderr.readlines()), OUTPUT.exists()) == (2, 1, False)


def test_other_settings_or_input_are_never_mixed_in(batch, main_gguf):
    json_of(*batch)
    before = OUTPUT.read_bytes()
    Path("moved.gguf").symlink_to(main_gguf)
    assert json_of(*batch, "-t", 1, "-m", "moved.gguf")["kept"] == 3
    assert_refused(draftline(*batch, "--temp", 0), "other settings", "--overwrite")
    write("x", "y", "z")
    assert_refused(draftline(*batch), "other input", "--overwrite")
    write("a")
    assert draftline(*batch, "--overwrite", "-m", "absent.gguf").returncode == 2
    assert OUTPUT.read_bytes() == before
    assert (json_of(*batch, "--overwrite")["answered"], len(results())) == (1, 1)


@pytest.mark.parametrize("shape", [str, lambda text: {"id": text.lower(), "prompt": text}], ids=["", "ids"])
def test_answers_follow_their_rows_as_the_input_is_edited(batch, shape):
    def after(*prompts):
        write(*map(shape, prompts))
        counts = json_of(*batch)
        return counts["answered"], [(row["tokens"], row["decode_seconds"]) for row in results()]

    _, (a, b, c, d) = after("a", "b", "c", "d")
    assert after("d", "a", "c", "b") == (0, [d, a, c, b])
    assert after("d", "b") == (0, [d, b])
    asked, (_, corrected, _) = after("d", "B", "a")
    assert (asked, corrected[0] != b[0]) == (1, True)
    replaced = map(json.loads, Path("out.jsonl.replaced").read_text().splitlines())
    assert sorted(row["tokens"] for row in replaced) == sorted([b[0], c[0]])
    assert after("a", "b", "c", "d", "B") == (0, [a, b, c, d, corrected])
    after("a")
    json_of(*batch, "--overwrite")
    assert sorted(path.name for path in Path().iterdir()) == [INPUT.name, OUTPUT.name]


def test_rows_with_one_prompt_each_keep_an_answer_of_their_own(batch):
    write("a", "b", "a")
    json_of(*batch, "--seed", -1)
    first, other, second = (row["seed"] for row in results())
    write("new", "b", "a", "a", "a")
    assert json_of(*batch, "--seed", -1)["answered"] == 2
    seeds = [row["seed"] for row in results()]
    assert (seeds[1], {first, second} < {*seeds[2:]}) == (other, True)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_answers_that_wait_behind_a_long_row_outlive_the_process(batch, how):
    def asking(count):
        return {"body": {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": count}}

    write(asking(2000), *[asking(2)] * 20)
    partial, command = Path(".out.jsonl.partial"), [DRAFTLINE, *map(str, batch), "--strategy", "off"]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as child:
        while child.poll() is None and not (partial.exists() and partial.read_bytes().count(b"\n") == 20):
            time.sleep(0.002)
        child.send_signal(how)
    assert OUTPUT.read_bytes() == b""
    write(asking(3), *[asking(2)] * 20)
    assert json_of(*command[1:])["kept"] == 20
    assert [result["id"] for result in results()] == list(range(1, 22))


def test_a_file_that_is_not_ours_or_is_in_use_is_left_alone(batch):
    OUTPUT.write_text("my notes")
    assert_refused(draftline(*batch), "other than a batch result on line 1")
    with OUTPUT.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        assert_refused(draftline(*batch, "--overwrite"), "Another run")
    assert_refused(draftline(*batch, "-o", INPUT, "--overwrite"), "a file of their own")
    assert_refused(draftline(*batch, "-o", "absent/out.jsonl"), "cannot be written")
    assert OUTPUT.read_text() == "my notes"


def test_prompts_may_come_through_a_pipe_but_there_must_be_some(batch):
    piped = ("batch", "-", *batch[2:])
    assert_refused(draftline(*piped, stdin=b"\n"), "no usable prompt")
    assert not OUTPUT.exists()
    assert json_of(*piped, stdin=b"a\nb\n")["answered"] == 2


def test_the_fingerprint_of_version_1_never_changes():
    settings = fingerprint.of_settings(Settings(model="a/b:Q8_0", temperature=0.5, stop=("x",)))
    assert str(fingerprint.of_row(Row("x", 7, "Hi é", "S"), settings)) == "1:b85a7b863a8c:935bd30411bf"


def test_results_may_be_the_only_file_of_their_folder_that_can_be_written(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "access", lambda *_: False)
    with Results(tmp_path / "out.jsonl") as files:
        files.early.append(result := {"id": 2, "fingerprint": "1:a:b"})
    with Results(tmp_path / "out.jsonl") as files:
        assert ([*files.early], [path.name for path in tmp_path.iterdir()]) == ([result], ["out.jsonl"])
