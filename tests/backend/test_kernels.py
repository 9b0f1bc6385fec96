"""The kernels inside ggml's graphs, against the plain reference."""

import numpy as np
import pytest
from gguf import GGMLQuantizationType

from draftline.backend.kernels import build, probe, reference
from draftline.backend.kernels.selftest import ATTENTION_TOLERANCE, PRODUCT_TOLERANCE
from draftline.backend.model import LlamaModel

Q8_0 = GGMLQuantizationType.Q8_0


def test_the_sources_compile_without_a_warning(kernels, tmp_path):
    build.compile_to(tmp_path / "k.so", ["-Wall", "-Wextra", "-Wshadow", "-Werror"])
    assert (tmp_path / "k.so").exists()


@pytest.mark.parametrize(("rows", "columns"), [(1, 32), (7, 96), (16, 256), (33, 288), (250, 576)])
def test_products_of_odd_shapes_have_the_same_bits_at_any_width_on_any_threads(kernels, rows, columns):
    rng = np.random.default_rng(rows)
    weights = reference.random_weights(rng, Q8_0, rows, columns)
    x = rng.standard_normal((20, columns), np.float32)
    whole = probe.product(kernels, Q8_0, weights, x, 1)
    assert whole.taken
    assert (
        reference.error(whole.values.reshape(1, -1), reference.product(Q8_0, weights, x).reshape(1, -1))
        < 0.02
    )
    for width in range(1, 20):
        part = probe.product(kernels, Q8_0, weights, x[-width:], 1 + width % 5)
        assert np.array_equal(part.values, whole.values[-width:])


def test_the_largest_weights_cannot_overflow_a_sum(kernels):
    """Each token meets rows whose bytes are all extreme, with the token's own signs or the opposite ones."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((60, 64), np.float32)
    x[:20] = np.abs(x[:20])
    x[10:30] = np.sign(x[10:30]) * rng.uniform(0.97, 1, (20, 64))
    x[40:] *= rng.random((20, 64)) < 0.3
    blocks = np.empty((120, 2, 34), np.uint8)
    blocks[..., :2] = np.array([1], np.float16).view(np.uint8)
    blocks[..., 2:] = np.where(np.concatenate([x, -x]) > 0, 127, 128).reshape(120, 2, 32)
    weights = blocks.reshape(120, -1)
    values = probe.product(kernels, Q8_0, weights, x, 2).values
    assert reference.error(values, reference.product(Q8_0, weights, x)) < PRODUCT_TOLERANCE


def test_activations_of_any_size(kernels):
    rng = np.random.default_rng(0)
    weights = reference.random_weights(rng, Q8_0, 64, 256)
    x = rng.standard_normal((5, 256), np.float32) * np.float32([[1e-15], [1e15], [1], [1], [0]])
    x[2, 7], x[3, 32:] = 30_000, 0
    values = probe.product(kernels, Q8_0, weights, x, 2).values
    assert reference.error(values[:4], reference.product(Q8_0, weights, x[:4])) < PRODUCT_TOLERANCE
    assert not values[4].any()


def attention_inputs(tokens=50, cells=256, heads=6, cache_heads=2, size=64):
    rng = np.random.default_rng(0)
    queries = 3 * rng.standard_normal((tokens, heads, size), np.float32)
    cache = list(rng.standard_normal((2, cells, cache_heads, size)).astype(np.float16))
    return queries, cache, np.where(np.tri(tokens, cells, 100), 0, -np.inf).astype(np.float16)


@pytest.mark.parametrize(
    ("heads", "cache_heads", "size"), [(5, 5, 64), (9, 3, 64), (8, 2, 128), (64, 1, 256)]
)
def test_attention_has_the_same_bits_at_any_width_on_any_threads(kernels, heads, cache_heads, size):
    queries, cache, mask = attention_inputs(heads=heads, cache_heads=cache_heads, size=size)
    mask[np.tri(*mask.shape, 30, dtype=bool)] = -np.inf  # A sliding window.
    whole = probe.attention(kernels, queries, cache, mask, 1)
    assert whole.taken
    assert reference.error(whole.values, reference.attention(queries, cache, mask)) < ATTENTION_TOLERANCE
    for width in (1, 2, 3, 4, 8, 17):
        part = probe.attention(kernels, queries[-width:], cache, mask[-width:], 1 + width % 5)
        assert np.array_equal(part.values, whole.values[-width:])


def test_attention_does_not_depend_on_where_its_cells_lie(kernels):
    """In a tree, a node's ancestors have other branches between them."""
    queries, cache, mask = attention_inputs()
    _, spread, _ = attention_inputs(cells=768)
    places = np.sort(np.random.default_rng(1).choice(768, 256, replace=False))
    spread_mask = np.full((50, 768), -np.inf, np.float16)
    spread[0][places], spread[1][places], spread_mask[:, places] = *cache, mask
    expected = probe.attention(kernels, queries, cache, mask, 2).values
    assert np.array_equal(probe.attention(kernels, queries, spread, spread_mask, 2).values, expected)


def test_nodes_that_are_not_covered_are_left_to_ggml(kernels):
    queries, cache, mask = attention_inputs(size=96)
    other_size = probe.attention(kernels, queries, cache, mask, 2)
    assert not other_size.taken
    assert reference.error(other_size.values, reference.attention(queries, cache, mask)) < 0.02
    assert not probe.attention(kernels, *attention_inputs(), 2, soft_cap=30).taken
    ones = np.ones((4, 32), np.float32)
    other_format = probe.product(kernels, GGMLQuantizationType.F16, ones.astype(np.float16), ones, 2)
    assert (other_format.taken, other_format.values.tolist()) == (False, [[32] * 4] * 4)


def test_a_whole_model_gives_the_same_bits_however_it_is_fed(kernels, main_gguf):
    """Past 512 cells, where ggml's own attention changes its order of summing."""
    tokens = np.random.default_rng(0).integers(0, 256, 640).tolist()

    def last_logits(width, threads, split):
        model = LlamaModel(main_gguf, context_size=1024, threads=threads, gpu_layers=0, kernels=kernels)
        model.extend(tokens[:split], 0, 0)
        model.extend(tokens[split:608], split, 0)
        parts = [(tokens[at : at + width], at) for at in range(608, 640, width)]
        rows = np.concatenate([model.extend(part, at, len(part)).copy() for part, at in parts])
        model.close()
        return rows

    expected = last_logits(1, 1, 1)
    for width in range(2, 33):
        assert np.array_equal(last_logits(width, 1 + width % 2, 17 * width), expected)
