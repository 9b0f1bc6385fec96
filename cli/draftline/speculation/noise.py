"""Gumbel noise that depends on (seed, position, token id) and on nothing else.

The argmax of log-probabilities plus Gumbel noise is a sample from those probabilities. Keying the noise,
in place of drawing it from a stream, makes that sample the same however many drafts came before it
(Daliri et al., arXiv 2408.07978). A stored seed relies on these exact numbers: do not change them.
"""

import numpy as np
from numpy.typing import NDArray

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


def gumbel(seed: int, position: int, tokens: NDArray[np.intp]) -> NDArray[np.float64]:
    key = _mix(_mix(np.array([seed], np.uint64)) + np.uint64(position))
    bits = _mix(key + tokens.astype(np.uint64) * _GOLDEN)
    uniform = ((bits >> np.uint64(12)).astype(np.float64) + 0.5) * 2.0**-52
    return -np.log(-np.log(uniform))


def _mix(bits: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """One step of SplitMix64."""
    bits = bits + _GOLDEN
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return bits ^ (bits >> np.uint64(31))
