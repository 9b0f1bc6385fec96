"""The kernels inside llama.cpp: which nodes they take, and what whole models then compute."""

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType

from draftline.backend.kernels import probe, reference
from draftline.backend.model import LlamaModel
from draftline.backend.quantize import quantize
from draftline.models.header import read_model
from tests.rigs import tiny
from tests.rigs.tensors import attention_inputs

TOKENS = np.random.default_rng(0).integers(0, 256, 640).tolist()


def test_nodes_that_are_not_covered_are_left_to_ggml(kernels):
    queries, cache, mask = attention_inputs(size=96)
    other_size = probe.attention(kernels, queries, cache, mask, 2)
    assert not other_size.taken
    assert reference.error(other_size.values, reference.attention(queries, cache, mask)) < 0.02
    assert not probe.attention(kernels, *attention_inputs(), 2, soft_cap=30).taken
    ones = np.ones((4, 32), np.float32)
    other_format = probe.product(kernels, GGMLQuantizationType.F16, ones.astype(np.float16), ones, 2)
    assert (other_format.taken, other_format.values.tolist()) == (False, [[32] * 4] * 4)


def last_logits(path, kernels, width=32, threads=2, split=1):
    """Past 512 cells, where ggml's own attention changes its order of summing."""
    model = LlamaModel(path, context_size=1024, threads=threads, gpu_layers=0, kernels=kernels)
    model.extend(TOKENS[:split], 0, 0)
    model.extend(TOKENS[split:608], split, 0)
    parts = [(TOKENS[at : at + width], at) for at in range(608, 640, width)]
    rows = np.concatenate([model.extend(part, at, len(part)).copy() for part, at in parts])
    model.close()
    return rows


@pytest.mark.parametrize(
    ("quant", "formats"),
    [
        ("Q8_0", "Q8_0"),
        ("Q6_K", "Q6_K"),
        ("Q5_K_M", "Q5_K Q6_K"),
        ("Q5_1", "Q5_1 Q6_K"),
        ("Q5_0", "Q5_0 Q6_K"),
        ("Q4_K_M", "Q4_K Q6_K"),
        ("Q4_0", "Q4_0 Q6_K"),
    ],
)
def test_a_model_gives_the_same_bits_however_it_is_fed_and_stays_close_to_f16(
    kernels, tmp_path, quant, formats
):
    exact, path = tiny.write_gguf(tmp_path / "exact.gguf", kind="F16"), tmp_path / "quantized.gguf"
    quantize(exact, path, quant, lambda done, total: None)
    assert {matrix.format for matrix in read_model(path).matrices.values()} == set(formats.split())

    expected = last_logits(path, kernels, width=1, threads=1)
    for width in range(2, 33):
        assert np.array_equal(last_logits(path, kernels, width, 1 + width % 2, 17 * width), expected)
    truth = last_logits(exact, None)
    # Random weights make activations with no outliers, the worst case for quantize_16.c. The tighter bound
    # on a trained model is in test_real_models.py.
    assert np.square(expected - truth).mean() < 1.5 * np.square(last_logits(path, None) - truth).mean()


def test_experts_run_on_stock_kernels_beside_ours(kernels, tmp_path):
    def add_experts(writer):
        writer.add_expert_count(4)
        writer.add_expert_used_count(4)  # All of them, so that rounding cannot change which.
        rng, kind = np.random.default_rng(0), GGMLQuantizationType.Q8_0
        for layer in range(tiny.LAYERS):
            writer.add_tensor(
                f"blk.{layer}.ffn_gate_inp.weight", rng.standard_normal((4, tiny.WIDTH), np.float32) / 16
            )
            for part in ("gate", "up", "down"):
                shape = (tiny.WIDTH, tiny.HIDDEN) if part == "down" else (tiny.HIDDEN, tiny.WIDTH)
                values = gguf.quantize(rng.standard_normal((4, *shape), np.float32) / 16, kind)
                writer.add_tensor(f"blk.{layer}.ffn_{part}_exps.weight", values, raw_dtype=kind)

    path = tiny.write_gguf(tmp_path / "m.gguf", edit=add_experts, without=("ffn_gate", "ffn_up", "ffn_down"))
    ours, stock = last_logits(path, kernels), last_logits(path, None)
    assert 0 < reference.error(ours, stock) < 0.2
