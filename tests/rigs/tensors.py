"""Inputs for the kernels."""

import numpy as np


def attention_inputs(tokens=50, cells=256, heads=6, cache_heads=2, size=64):
    rng = np.random.default_rng(0)
    queries = 3 * rng.standard_normal((tokens, heads, size), np.float32)
    cache = list(rng.standard_normal((2, cells, cache_heads, size)).astype(np.float16))
    return queries, cache, np.where(np.tri(tokens, cells, 100), 0, -np.inf).astype(np.float16)
