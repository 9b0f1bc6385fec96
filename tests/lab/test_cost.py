import sys

import numpy as np
import pytest

from draftline.backend.model import LlamaModel
from draftline.lab.random_model import SHAPES, write_random
from draftline.models import synthetic
from draftline.models.header import read_model
from tests.rigs.process import assert_refused, draftline, json_of

BENCH = (sys.executable, "-m", "draftline.lab")


def test_every_width_and_context_is_timed_on_both_sides(kernels, main_gguf):
    arguments = ("cost", "-m", main_gguf, "--widths", "8,3", "--contexts", "300,10", "--repeats", 2)
    result = json_of(*arguments, program=BENCH)
    assert result["weight_bytes"] == (2 * 9 * 256 + 260) * 256 * 34 // 32
    assert [costs["context"] for costs in result["contexts"]] == [10, 300]
    for costs in result["contexts"]:
        assert {side: list(times) for side, times in costs["milliseconds"].items()} == {
            side: ["1", "3", "8"] for side in ("kernels", "stock")
        }
    assert "stock, context 300" in draftline(*arguments, program=BENCH).stdout
    assert_refused(draftline(*arguments, "--widths", "0", program=BENCH), "--widths")


@pytest.mark.parametrize(("quant", "formats"), [("Q8_0", {"Q8_0"}), ("Q4_K_M", {"Q4_K", "Q6_K"})])
def test_a_random_model_runs_and_its_numbers_stay_in_range(tmp_path, quant, formats):
    shape = synthetic.Shape(layers=3, width=256, hidden=512, heads=4, kv_heads=1, vocabulary=300)
    write_random(tmp_path / "m.gguf", shape, quant)
    assert {matrix.format for matrix in read_model(tmp_path / "m.gguf").matrices.values()} == formats
    model = LlamaModel(tmp_path / "m.gguf", context_size=64, threads=1, gpu_layers=0, kernels=None)
    assert 0.3 < model.extend([5, 6, 7], 0, 3).std() < 3
    model.close()


@pytest.mark.parametrize(
    ("name", "count"), [("llama-3.1-8b", 8_030_261_248), ("llama-3.2-1b", 1_235_814_400)]
)
def test_a_shape_has_its_published_number_of_weights(name, count):
    assert sum(np.prod(size) for _, size in synthetic._tensors(SHAPES[name])) == count
