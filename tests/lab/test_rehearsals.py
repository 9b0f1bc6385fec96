import json
import sys

from tests.rigs.process import draftline

BENCH = (sys.executable, "-m", "draftline.lab")


def printed(*arguments):
    done = draftline(*arguments, program=BENCH)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_set_up_of_the_article_in_small(kernels):
    result = json.loads(printed("article", "--tiny"))
    assert (result["check"], result["downloaded_by_check"]) == ("This will work here.", [])
    assert result["downloaded"] == ["Llama-3.2-1B-Instruct-Q8_0.gguf", "Meta-Llama-3.1-8B-Instruct-Q8_0.gguf"]
    assert [run["same_as_off"] for run in result["runs"].values()] == [True] * 4
    assert result["runs"]["article, p-min 0"]["drafted"] > 100


def test_a_short_soak(kernels, main_gguf, draft_gguf):
    result = json.loads(printed("soak", "-m", main_gguf, "-md", draft_gguf, "--requests", 120))
    assert result["wrong"] == 0
    assert all(result["requests"][kind] > 0 for kind in ("interrupted", "ended by context", "ended by stop"))
