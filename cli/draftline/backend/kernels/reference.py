"""What the kernels should compute, written plainly in float64, and random inputs to try them on."""

from collections.abc import Sequence
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

# Where each format keeps its F16 scales. Every other byte of a block may hold any value.
_SCALE_OFFSETS = {
    "Q8_0": [0],
    "Q4_0": [0],
    "Q5_0": [0],
    "Q5_1": [0, 2],
    "Q4_K": [0, 2],
    "Q5_K": [0, 2],
    "Q6_K": [208],
}


def random_weights(
    rng: np.random.Generator,
    kind: gguf.GGMLQuantizationType,
    rows: int,
    columns: int,
    scale: float = 0.01,
    fill: int | None = None,
) -> NDArray[np.uint8]:
    """Scales go up to `scale`. `fill` replaces every other byte."""
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    blocks = rng.integers(0, 256, (rows, columns // block, block_bytes), np.uint8)
    if fill is not None:
        blocks.fill(fill)
    for offset in _SCALE_OFFSETS[kind.name]:
        scales = rng.uniform(-scale, scale, (*blocks.shape[:2], 1)).astype(np.float16)
        blocks[..., offset : offset + 2] = scales.view(np.uint8)
    return blocks.reshape(rows, -1)


def product(
    kind: gguf.GGMLQuantizationType, weights: NDArray[np.uint8], x: NDArray[np.float32]
) -> NDArray[np.float64]:
    matrix: NDArray[np.float64] = gguf.dequantize(weights, kind).astype(np.float64)
    return x.astype(np.float64) @ matrix.T


def attention(
    queries: NDArray[np.float32], cache: Sequence[NDArray[np.float16]], mask: NDArray[np.float16]
) -> NDArray[np.float64]:
    _, heads, size = queries.shape
    keys, values = (np.repeat(part, heads // part.shape[1], axis=1).astype(np.float64) for part in cache)
    scores = np.einsum("thd,chd->thc", queries, keys) / np.sqrt(size) + mask[:, None, :]
    weights = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return np.asarray(np.einsum("thc,chd->thd", weights / weights.sum(axis=-1, keepdims=True), values))


def error(actual: NDArray[Any], expected: NDArray[Any]) -> float:
    """The worst token's distance from what it should be, relative to that. NaN if anything is."""
    flat = expected.reshape(len(expected), -1)
    return float(
        np.max(np.linalg.norm(actual.reshape(flat.shape) - flat, axis=1) / np.linalg.norm(flat, axis=1))
    )
