"""Inputs for the kernels."""

import numpy as np


def attention_inputs(tokens=50, cells=256, heads=6, cache_heads=2, size=64, value_size=None):
    rng = np.random.default_rng(0)
    queries = 3 * rng.standard_normal((tokens, heads, size), np.float32)
    shapes = [(cells, cache_heads, size), (cells, cache_heads, value_size or size)]
    cache = [rng.standard_normal(shape).astype(np.float16) for shape in shapes]
    return queries, cache, np.where(np.tri(tokens, cells, cells - 156), 0, -np.inf).astype(np.float16)
