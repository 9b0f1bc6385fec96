"""Checks that a new build of the kernels takes its nodes, gets them right, and ignores the batch size."""

import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
from gguf import GGMLQuantizationType
from numpy.typing import NDArray

from draftline.backend.kernels import probe, reference
from draftline.backend.kernels.build import FORMATS
from draftline.backend.kernels.native import Kernels

# Quantizing activations to bytes costs about 0.005.
PRODUCT_TOLERANCE, ATTENTION_TOLERANCE = 0.02, 1e-5

_TOKENS = 18  # Enough for the loops that many tokens take.


def _main(path: str) -> None:
    kernels, rng = Kernels(Path(path)), np.random.default_rng(0)
    for name in FORMATS:
        _check_product(kernels, GGMLQuantizationType[name], rng)
    _check_experts(kernels, rng)
    _check_small_ops(kernels, rng)
    _check_attention(kernels, 64, reference.PLAIN, rng)
    _check_attention(kernels, 80, reference.Variant(soft_cap=2, sinks=rng.random(6, np.float32)), rng)


def _check_attention(
    kernels: Kernels, size: int, variant: reference.Variant, rng: np.random.Generator
) -> None:
    queries = rng.standard_normal((_TOKENS, 6, size), np.float32)
    cache = list(rng.standard_normal((2, 256, 3, size)).astype(np.float16))
    mask = np.where(np.tri(_TOKENS, 256, 200), 0, -np.inf).astype(np.float16)
    _compare(
        "attention",
        lambda count, threads: probe.attention(
            kernels, queries[:count], cache, mask[:count], threads, variant
        ),
        reference.attention(queries, cache, mask, variant),
        ATTENTION_TOLERANCE,
    )


def _check_small_ops(kernels: Kernels, rng: np.random.Generator) -> None:
    x = rng.standard_normal((_TOKENS, 3, 64), np.float32)
    _compare(
        "the chain of small operations",
        lambda count, threads: probe.small_ops(kernels, x[:count], threads),
        probe.small_ops(None, x, 1).values.astype(np.float64),
        0.005,  # ggml's GELU is a table of F16s.
    )


def _check_experts(kernels: Kernels, rng: np.random.Generator) -> None:
    kind = GGMLQuantizationType.Q4_K
    weights = reference.random_weights(rng, kind, 3 * 40, 256).reshape(3, 40, -1)
    x, chosen = rng.standard_normal((_TOKENS, 1, 256), np.float32), rng.integers(0, 3, (_TOKENS, 2), np.int32)
    _compare(
        "the product with experts",
        lambda count, threads: probe.product(kernels, kind, weights, x[:count], threads, chosen[:count]),
        reference.experts(kind, weights, x, chosen),
        PRODUCT_TOLERANCE,
    )


def _check_product(kernels: Kernels, kind: GGMLQuantizationType, rng: np.random.Generator) -> None:
    weights = reference.random_weights(rng, kind, 83, 512)
    x = rng.standard_normal((_TOKENS, 512), np.float32)
    _compare(
        f"the {kind.name} product",
        lambda count, threads: probe.product(kernels, kind, weights, x[:count], threads),
        reference.product(kind, weights, x),
        PRODUCT_TOLERANCE,
    )


def _compare(
    name: str, run: Callable[[int, int], probe.Result], expected: NDArray[np.float64], tolerance: float
) -> None:
    whole = run(_TOKENS, 2)
    if not whole.taken:
        sys.exit(f"the kernels did not take {name}")
    if not reference.error(whole.values, expected) < tolerance:
        sys.exit(f"{name} is wrong")
    for count in range(1, _TOKENS):
        if not np.array_equal(run(count, 1).values, whole.values[:count]):
            sys.exit(f"{name} changes with the batch")


if __name__ == "__main__":
    _main(sys.argv[1])
