"""The main model's own log-probabilities, before any penalty, grammar, filter or temperature."""

from typing import NamedTuple

import numpy as np

from draftline.decoding.model import Logits
from draftline.decoding.sampler import likeliest

_LEAST = -9999.0  # In place of minus infinity, which JSON cannot hold.


class LogProbabilities(NamedTuple):
    own: float
    top: list[tuple[int, float]]
    """The likeliest tokens, likeliest first."""


def log_probabilities(logits: Logits, token: int, count: int) -> LogProbabilities:
    shifted = logits - logits.max()
    total = np.log(np.exp(shifted).sum(dtype=np.float64))
    tokens = [token, *(likeliest(logits, count).tolist() if count else ())]
    own, *others = np.maximum(shifted[tokens] - total, _LEAST).tolist()
    return LogProbabilities(own, list(zip(tokens[1:], others, strict=True)))
