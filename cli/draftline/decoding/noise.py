"""Gumbel noise that depends on (seed, position, token id) and on nothing else.

The argmax of log-probabilities plus Gumbel noise is a sample from those probabilities. Keying the noise,
in place of drawing it from a stream, makes that sample the same however many drafts came before it
(Daliri et al., arXiv 2408.07978). A stored seed relies on these exact numbers: do not change them.
"""

from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

_GOLDEN, _FIRST, _SECOND = map(np.uint64, (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB))
_12, _27, _30, _31 = map(np.uint64, (12, 27, 30, 31))


def gumbel(seed: int, position: int, tokens: NDArray[np.intp]) -> NDArray[np.float64]:
    return -np.log(-np.log(uniform(seed, position, tokens)))


def uniform(seed: int, position: int, keys: NDArray[np.intp]) -> NDArray[np.float64]:
    """Returns a number in (0, 1) for each key. No token id is negative, so such keys serve other draws."""
    bits = _mix(_key(seed, position) + keys.astype(np.uint64) * _GOLDEN)
    return ((bits >> _12).astype(np.float64) + 0.5) * 2.0**-52


@lru_cache(maxsize=256)
def _key(seed: int, position: int) -> NDArray[np.uint64]:
    return _mix(_mix(np.array([seed], np.uint64)) + np.uint64(position))


def _mix(bits: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """One step of SplitMix64."""
    bits = bits + _GOLDEN
    bits = (bits ^ (bits >> _30)) * _FIRST
    bits = (bits ^ (bits >> _27)) * _SECOND
    return bits ^ (bits >> _31)
