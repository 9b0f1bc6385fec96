import json
import shlex
import sys

import pytest

from lab.__main__ import app as lab
from tests.rigs.in_process import draftline
from tests.rigs.peer import PEER
from tests.rigs.process import assert_refused


@pytest.fixture
def racing(kernels, main_gguf, tmp_path):
    """Runs a benchmark against a stand-in peer. Returns the printed rows, and the peer's requests."""
    (script := tmp_path / "peer.py").write_text(PEER)
    peer = "other=" + shlex.join([sys.executable, str(script), str(log := tmp_path / "log"), "{model}"])

    def race(*arguments):
        done = draftline(*arguments, "-m", main_gguf, "-c", 1024, "-t", 1, "-n", 6, "--peer", peer, app=lab)
        assert done.returncode == 0, done.stderr
        return ([*map(json.loads, text.splitlines())] for text in (done.stdout, log.read_text()))

    return race


def test_the_whole_wait_counts_a_peers_start_and_gives_it_without_too(racing):
    rows, asked = racing("wait", "--ways", "stock", "--document", 300, "--repeats", 1)
    assert [(row["case"], row["system"]) for row in rows] == [
        (case, system) for case in ("short", "edit", "document") for system in ("stock", "other")
    ]
    assert [len(one["prompt"]) for one in asked] == [row["prompt_tokens"] for row in rows[::2]]
    assert rows[4]["prompt_tokens"] == pytest.approx(300, abs=3)
    assert all(0 < row["first_token"] <= row["whole"] for row in rows[::2])
    assert all(row["whole_if_running"] < row["whole"] for row in rows[1::2])


def test_a_long_prompt_is_read_once_and_its_steps_add_up(racing):
    (auto, other, off), asked = racing("long-context", "--lengths", "64,700", "--repeats", 1)
    assert [len(one["prompt"]) for one in asked[:3]] == pytest.approx([64, 64, 700], abs=3)
    assert (other["reading_64"], other["reading_700"], other["writing"]) == (64 / 2, 700 / 4, 10 / 0.5)
    assert auto["read"] == pytest.approx(700, abs=20)
    assert auto["tokens"] == off["tokens"]


def test_a_document_longer_than_the_manual_is_refused(kernels, main_gguf):
    assert_refused(draftline("long-context", "-m", main_gguf, "--lengths", 10**6, app=lab), "fewer than")


def test_a_templated_job_is_run_with_and_without_earlier_answers(kernels, main_gguf):
    done = draftline("templated", "-m", main_gguf, "-t", 1, "-n", 8, "--rows", 2, app=lab)
    jobs = json.loads(done.stdout)
    assert list(jobs) == ["extract", "reply"]
    assert all(0 < job[way]["passes"] < job["tokens"] for job in jobs.values() for way in ("with", "without"))


def test_an_agents_conversation_is_mostly_cached(main_gguf):
    totals = json.loads(
        draftline("agent", "-m", main_gguf, "-t", 1, "-n", 2, "-c", 8192, "--words", 3, app=lab).stdout
    )
    assert totals["draftline"]["cached"] > 5 * totals["draftline"]["read"] > 0
