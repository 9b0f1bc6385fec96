"""Computes in plain float64 what the kernels should, and makes random weights to try them on."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

# Where each format keeps its F16 scales. Every other byte of a block may hold any value.
_SCALE_OFFSETS = {
    **{name: [0] for name in ("Q8_0", "Q5_0", "Q4_0", "IQ4_NL", "IQ4_XS")},
    **{name: [0, 2] for name in ("Q5_1", "Q4_1", "Q5_K", "Q4_K")},
    **{name: [0] for name in ("IQ3_S", "IQ3_XXS", "IQ2_S", "IQ2_XS", "IQ2_XXS", "IQ1_S")},
    "TQ2_0": [64],
    "TQ1_0": [52],
    "IQ1_M": [],
    "Q6_K": [208],
    "Q3_K": [108],
    "Q2_K": [80, 82],
    "MXFP4": [],
}


class Variant(NamedTuple):
    """What some models add to attention."""

    soft_cap: float = 0
    max_bias: float = 0
    """ALiBi's maximum bias, or 0 for none."""
    sinks: NDArray[np.float32] | None = None


PLAIN = Variant()


def random_weights(
    rng: np.random.Generator,
    kind: gguf.GGMLQuantizationType,
    rows: int,
    columns: int,
    scale: float = 0.01,
    fill: int | None = None,
) -> NDArray[np.uint8]:
    """Returns a random matrix in the format `kind`, whose scales (or floats) go up to `scale`.

    In a quantized format, `fill` replaces every byte that is not part of a scale.
    """
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    if block == 1:
        floats = rng.uniform(-scale, scale, (rows, columns)).astype(np.float32)
        return gguf.quantize(floats, kind).view(np.uint8)
    blocks = rng.integers(0, 256, (rows, columns // block, block_bytes), np.uint8)
    if fill is not None:
        blocks.fill(fill)
    if kind.name == "MXFP4":  # Its scale is a power of two, in the first byte.
        blocks[..., 0] = 128 + int(np.log2(scale)) - rng.integers(0, 3, blocks.shape[:2])
    if kind.name == "IQ1_M":  # Its scale is the top nibbles of the last four pairs of bytes.
        bits = rng.uniform(-scale, scale, (*blocks.shape[:2], 1)).astype(np.float16).view(np.uint16)
        blocks[..., 49::2] = blocks[..., 49::2] & 15 | (bits >> np.arange(0, 16, 4) & 15) << 4
    for offset in _SCALE_OFFSETS[kind.name]:
        scales = rng.uniform(-scale, scale, (*blocks.shape[:2], 1)).astype(np.float16)
        blocks[..., offset : offset + 2] = scales.view(np.uint8)
    return blocks.reshape(rows, -1)


def product(
    kind: gguf.GGMLQuantizationType, weights: NDArray[np.uint8], x: NDArray[np.float32]
) -> NDArray[np.float64]:
    matrix: NDArray[np.float64] = gguf.dequantize(weights, kind).astype(np.float64)
    return x.astype(np.float64) @ matrix.T


def experts(
    kind: gguf.GGMLQuantizationType,
    weights: NDArray[np.uint8],
    x: NDArray[np.float32],
    chosen: NDArray[np.int32],
) -> NDArray[np.float64]:
    inputs = np.broadcast_to(x, (*chosen.shape, x.shape[-1]))
    results = np.zeros((*chosen.shape, weights.shape[1]))
    for expert, own in enumerate(weights):
        results[chosen == expert] = product(kind, own, inputs[chosen == expert])
    return results


def attention(
    queries: NDArray[np.float32],
    cache: Sequence[NDArray[np.float16]],
    mask: NDArray[np.float16],
    variant: Variant = PLAIN,
) -> NDArray[np.float64]:
    _, heads, size = queries.shape
    keys, values = (np.repeat(part, heads // part.shape[1], axis=1).astype(np.float64) for part in cache)
    scores = np.einsum("thd,chd->thc", queries, keys) / np.sqrt(size)
    if variant.soft_cap:
        scores = variant.soft_cap * np.tanh(scores / variant.soft_cap)
    whole = 2 ** int(np.log2(heads))
    steps = np.concatenate([np.arange(whole) + 1, np.arange(heads - whole) + 0.5])
    scores += mask[:, None, :] * 2 ** (-variant.max_bias * steps / whole)[:, None]
    peaks = scores.max(axis=-1, keepdims=True)
    weights = np.exp(scores - peaks)
    totals = weights.sum(axis=-1, keepdims=True)
    if variant.sinks is not None:
        totals += np.exp(variant.sinks[:, None] - peaks)
    return np.asarray(np.einsum("thc,chd->thd", weights / totals, values))


def error(actual: NDArray[Any], expected: NDArray[Any]) -> float:
    """Returns the largest relative error of any token's result, or NaN if any value is NaN."""
    flat = expected.reshape(len(expected), -1)
    return float(
        np.max(np.linalg.norm(actual.reshape(flat.shape) - flat, axis=1) / np.linalg.norm(flat, axis=1))
    )
