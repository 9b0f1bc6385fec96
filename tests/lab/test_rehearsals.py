import json

import pytest

from lab.__main__ import app as lab
from tests.rigs import in_process
from tests.rigs.process import BENCH, draftline


def printed(*arguments):
    done = in_process.draftline(*arguments, app=lab)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_set_up_of_the_article_in_small(kernels):
    result = json.loads(printed("article", "--tiny"))
    assert (result["check"], result["downloaded_by_check"]) == ("This will work here.", [])
    assert result["downloaded"] == ["Llama-3.2-1B-Instruct-Q8_0.gguf", "Meta-Llama-3.1-8B-Instruct-Q8_0.gguf"]
    assert [run["same_as_off"] for run in result["runs"].values()] == [True] * 4
    assert result["runs"]["article, p-min 0"]["drafted"] > 100


@pytest.mark.slow
def test_a_short_soak(kernels, main_gguf, draft_gguf):
    """It interrupts itself with signals, so it needs a process of its own."""
    done = draftline("soak", "-m", main_gguf, "-md", draft_gguf, "-t", 1, "--requests", 120, program=BENCH)
    assert done.returncode == 0, done.stderr
    result = json.loads(done.stdout)
    assert result["wrong"] == 0
    assert all(
        result["requests"][kind] > 0
        for kind in ("interrupted", "ended by context", "ended by stop", "in a batch", "cancelled in a batch")
    )


def test_a_batch_of_rows_is_timed_and_is_the_same_alone(kernels, main_gguf, draft_gguf):
    result = json.loads(printed("batching", "-m", main_gguf, "-md", draft_gguf, "-n", 8, "-t", 1, "--json"))
    assert (result["same_tokens"], [*result["systems"]]) == (32, ["batch", "--parallel 1", "batch, again"])


def test_lengths_take_turns_and_rows_are_weighed(kernels, main_gguf, draft_gguf, tmp_path):
    pair = ("-m", main_gguf, "-md", draft_gguf, "-t", 1)
    (tmp_path / "prompts.txt").write_text("One\nTwo\n")
    rates = json.loads(printed("lengths", tmp_path / "prompts.txt", *pair, "-n", 8, "--fixed", 2))
    assert [name for name, rate in rates.items() if rate > 0] == ["auto", "plain", "fixed 2"]
    assert [*json.loads(printed("rows", *pair, "--counts", "2,3"))] == ["2", "3"]
