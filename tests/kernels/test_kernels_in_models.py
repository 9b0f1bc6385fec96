"""The kernels inside llama.cpp: which nodes they take, and what whole models then compute."""

from contextlib import closing

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType

from draftline.backend import devices, library, quantize
from draftline.backend.context import Context
from draftline.backend.kernels import probe, reference
from draftline.backend.kernels.native import Streaming
from draftline.backend.layout import Layout
from draftline.backend.solo import Solo
from draftline.backend.weights import Weights
from draftline.models.header import read_model
from tests.rigs import tiny
from tests.rigs.tensors import attention_inputs

TOKENS = np.random.default_rng(0).integers(0, 256, 640).tolist()


def test_nodes_that_are_not_covered_are_left_to_ggml(kernels):
    queries, cache, mask = attention_inputs(size=1056)
    other_size = probe.attention(kernels, queries, cache, mask, 2)
    assert not other_size.taken
    assert reference.error(other_size.values, reference.attention(queries, cache, mask)) < 0.02
    ones, kind = np.ones((4, 256), np.float32), GGMLQuantizationType.NVFP4
    other_format = probe.product(kernels, kind, tiny.quantize(ones, kind), ones, 2)
    assert not other_format.taken
    assert np.allclose(other_format.values, 256, rtol=0.01)


def logits_by_width(path, kernels, widths, threads=1, split=1, repack=True):
    """The last 32 rows, read at each width. They lie past 512 cells, where ggml changes its order of sums."""
    model = Solo.load(path, context_size=1024, threads=threads, kernels=kernels, repack=repack)
    with closing(model):
        model.extend(TOKENS[:split], 0, 0)
        model.extend(TOKENS[split:608], split, 0)
        for width in widths:
            model.truncate(608)
            parts = [(TOKENS[at : at + width], at) for at in range(608, 640, width)]
            yield np.concatenate([model.extend(part, at, len(part)).copy() for part, at in parts])


def last_logits(path, kernels, width=32, *more, **options):
    with devices.without_accelerators():  # BLAS, as on a Mac, would not round the activations.
        (rows,) = logits_by_width(path, kernels, [width], *more, **options)
    return rows


@pytest.fixture(scope="module")
def exact(tmp_path_factory):
    """A model in F16, and its logits on llama.cpp's kernels."""
    path = tiny.write_gguf(tmp_path_factory.mktemp("exact") / "m.gguf", kind="F16")
    return path, last_logits(path, None)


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
        ("IQ4_XS", "IQ4_XS Q6_K"),
        ("IQ4_NL", "IQ4_NL Q6_K"),
        ("Q3_K_S", "Q3_K Q6_K"),
        ("Q2_K", "Q2_K Q3_K Q6_K"),
        ("BF16", "BF16"),
    ],
)
def test_a_model_gives_the_same_bits_however_it_is_fed_and_stays_close_to_f16(
    kernels, exact, tmp_path, monkeypatch, quant, formats
):
    (source, truth), path = exact, tmp_path / "quantized.gguf"
    monkeypatch.setattr(library, "echo_log", lambda _: None)
    assert quantize._main(source, path, quant) == 0
    assert {matrix.format for matrix in read_model(path).matrices.values()} == set(formats.split())

    expected, *others = logits_by_width(path, kernels, [1, *range(2, 33, 2)])
    splits = np.random.default_rng(list(quant.encode())).integers(2, 608, 2).tolist()
    others += logits_by_width(path, kernels, range(3, 33, 2), threads=2, split=splits[0])
    others += logits_by_width(path, kernels, [3], threads=2, split=splits[1], repack=False)
    assert [np.array_equal(rows, expected) for rows in others] == [True] * 32
    # Random weights make activations with no outliers, the worst case for quantize_16.c. The tighter bound
    # on a trained model is in test_real_models.py.
    assert np.square(expected - truth).mean() < 1.5 * np.square(last_logits(path, None) - truth).mean()


def test_experts_give_the_same_bits_however_they_are_fed_and_stay_close_to_stock(kernels, tmp_path):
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
    for width, repack in [(1, True), (4, True), (5, False)]:
        assert np.array_equal(last_logits(path, kernels, width, 1 + width % 2, 17 * width, repack), ours)


@pytest.mark.parametrize("kind", ["Q8_0", "F16"])
def test_listed_output_rows_keep_their_bits_as_the_list_changes(kernels, tmp_path, kind):
    words = tiny.tokens() + [f"word-{n}" for n in range(3000)]
    path = tiny.write_gguf(tmp_path / "m.gguf", vocabulary=words, kind=kind)
    model = Solo.load(path, context_size=64, threads=2, kernels=kernels)

    def logits(width):
        model.truncate(0)
        return model.extend(TOKENS[:width], 0, width).copy()

    whole, order = logits(6), np.random.default_rng(0).permutation(len(words)).astype(np.int32)
    for rows in (order[:100], order[:103], order[:1500], order[:50], order[2000:2600], order[:0]):
        model.context.limit_outputs(2000, rows)
        listed = np.isin(np.arange(len(words)), rows) | (not len(rows))
        for width in (1, 1, 6):
            scores = logits(width)
            assert np.array_equal(scores[:, listed], whole[:width, listed])
            assert (scores[:, ~listed] < -1e20).all()
    model.close()


def test_streamed_weights_keep_their_bits_and_skipped_layers_come_back(kernels, main_gguf):
    def logits(model):
        model.truncate(0)
        return model.extend(TOKENS[:5], 0, 5).copy()

    with closing(Solo.load(main_gguf, context_size=64, threads=1, kernels=kernels)) as model:
        expected = logits(model)
    with closing(Weights(main_gguf, kernels=kernels, streaming=Streaming(0.5, 2**18))) as weights:
        model = Solo(Context(weights, context_size=64, threads=1))
        for skipped in ([], [1], [-1, 5000], []):
            model.context.skip_layers(skipped)
            assert np.array_equal(logits(model), expected) == (skipped != [1])


@pytest.mark.parametrize(
    ("kind", "layout", "words"),
    [("NVFP4", Layout(), "the product with blk.0."), ("Q8_0", Layout(key_type="q4_0"), "a cache in q4_0")],
)
def test_a_survey_names_the_first_node_that_is_left_to_ggml(kernels, tmp_path, kind, layout, words):
    with closing(Weights(tiny.write_gguf(tmp_path / "m.gguf", kind=kind), kernels=kernels)) as weights:
        model = Solo(Context(weights, context_size=64, threads=1, layout=layout))
        model.context.survey()
        model.extend(TOKENS[:5], 0, 1)
        assert words in model.context.node_left
