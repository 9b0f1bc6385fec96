import json

import numpy as np
import pytest

from draftline.backend.kernels.instruction_sets import SETS, available
from draftline.backend.solo import Solo
from draftline.bench.random_weights import write_random
from draftline.drafting.calibration import Calibration
from draftline.models import synthetic
from draftline.models.header import read_model
from draftline.settings.values import choices
from lab.__main__ import app as lab
from lab.fit import maximum_likelihood
from lab.random_model import SHAPES
from tests.rigs.in_process import draftline, json_of
from tests.rigs.process import assert_refused


@pytest.fixture(autouse=True)
def _short_measurements(monkeypatch):
    monkeypatch.setattr("lab.limits._ROUNDS", 10**5)


def test_every_width_and_context_is_timed_on_both_sides(kernels, main_gguf):
    arguments = ("cost", "-m", main_gguf, "--widths", "8,3", "--contexts", "300,10", "--repeats", 2, "-t", 1)
    result = json_of(*arguments, app=lab)
    assert result["weight_bytes"] == (2 * 9 * 256 + 260) * 256 * 34 // 32
    assert [costs["context"] for costs in result["contexts"]] == [10, 300]
    for costs in result["contexts"]:
        assert {side: list(times) for side, times in costs["milliseconds"].items()} == {
            side: ["1", "3", "8"] for side in ("kernels", "stock")
        }
    assert "stock, context 300" in draftline(*arguments, app=lab).stdout
    assert_refused(draftline(*arguments, "--widths", "0", app=lab), "--widths")


@pytest.mark.parametrize(("quant", "formats"), [("Q8_0", {"Q8_0"}), ("Q4_K_M", {"Q4_K", "Q6_K"})])
def test_a_random_model_runs_and_its_numbers_stay_in_range(tmp_path, quant, formats):
    shape = synthetic.Shape(layers=3, width=256, hidden=512, heads=4, kv_heads=1, vocabulary=300)
    write_random(tmp_path / "m.gguf", shape, quant)
    assert {matrix.format for matrix in read_model(tmp_path / "m.gguf").matrices.values()} == formats
    model = Solo.load(tmp_path / "m.gguf", context_size=64, threads=1, kernels=None)
    assert 0.3 < model.extend([5, 6, 7], 0, 3).std() < 3
    model.close()


@pytest.mark.parametrize(
    ("name", "count"), [("llama-3.1-8b", 8_030_261_248), ("llama-3.2-1b", 1_235_814_400)]
)
def test_a_shape_has_its_published_number_of_weights(name, count):
    assert sum(np.prod(size) for _, size in synthetic._tensors(SHAPES[name])) == count


def test_each_width_is_a_share_of_the_limit_on_the_instruction_set_that_was_asked_for(kernels, main_gguf):
    lowest, *_ = here = available()
    arguments = ("cost", "-m", main_gguf, "--widths", "200", "--contexts", "10", "--repeats", 1, "-t", 1)
    result = json_of(*arguments, "--instruction-set", lowest, app=lab)
    (costs,) = result["contexts"]
    limit = max(
        result["weight_bytes"] / costs["read_bytes_per_second"],
        200 * result["weights"] / costs["multiply_adds_per_second"],
    )
    assert (result["instruction_set"], result["weights"]) == (lowest, (2 * 9 * 256 + 260) * 256)
    share = costs["share_of_limit"]["kernels"]["200"]
    assert share == pytest.approx(1e3 * limit / costs["milliseconds"]["kernels"]["200"])
    absent = next(name for name in SETS if name not in here)
    assert_refused(draftline("bench", "-m", main_gguf, "--instruction-set", absent), absent, lowest)
    assert_refused(draftline("run", "Hi", "--instruction-set", lowest, "--kernels", "off"), "drop one")


def test_every_instruction_set_can_be_named():
    assert choices("instruction_set") == ("auto", *SETS)


def test_one_shot_commands_their_start_and_a_draft_step_are_timed(kernels, main_gguf, draft_gguf, tmp_path):
    (tmp_path / "p.txt").write_text("Hi\n")
    pair = ("-m", main_gguf, "-md", draft_gguf)
    report = json_of("fresh", tmp_path / "p.txt", *pair, "-n", 8, "--by-hand", 1, "--busy", 1, app=lab)
    assert [(row["name"], row["same_text"]) for row in report["systems"]] == [
        (name, 1) for name in ("plain", "auto", "auto, -t 1")
    ]
    start = json.loads(draftline("start", *pair, "--repeats", 1, app=lab).stdout)
    assert min(start["cold"], start["alone"], start["warm"], start["reading"]) > 0
    steps = json.loads(draftline("draft-step", draft_gguf, "--repeats", 1, "-t", 1, app=lab).stdout)
    assert list(steps) == ["draft.gguf, whole", "draft.gguf, short list"]


def test_the_fit_finds_the_weights_that_made_its_data():
    rng, truth = np.random.default_rng(0), [-1.0, 0.0, 0.8, 0.5, 1.5]
    maker, outcomes = Calibration(truth[0], {"model": truth[1:]}), []
    for confidences in rng.uniform(0.02, 0.98, (8000, 2)).tolist():
        guesses = {"model": list(enumerate(confidences))}
        chances, tokens = zip(*maker.options(guesses), strict=True)
        outcomes.append((guesses, rng.choice([*tokens, 2], p=[*chances, 1 - sum(chances)])))
    bias, made, *others = maximum_likelihood(outcomes, maker)
    # With one drafter, the data cannot tell the bias from the weight for making a guess.
    assert [bias + made, *others] == pytest.approx([truth[0], *truth[2:]], abs=0.15)
