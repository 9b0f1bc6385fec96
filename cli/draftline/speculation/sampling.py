"""Pick a token from a row of logits, in llama.cpp's order: penalties, top-k, top-p, min-p, temperature.

llama.cpp's own samplers keep a history and a random stream, both of which would need rolling back. This
one is a pure function of the logits and the history, so it cannot record a rejected token.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from draftline.errors import RunError
from draftline.speculation.model import Logits
from draftline.speculation.noise import gumbel

PENALTY_WINDOW = 64

_GROUPS = 1024


@dataclass(frozen=True, kw_only=True)
class Sampler:
    seed: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repeat_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0

    def pick(self, logits: Logits, history: Sequence[int]) -> int:
        """The token that follows `history`."""
        logits = self._penalised(logits, history)
        if self.temperature == 0:
            return int(likeliest(logits, 1)[0])
        tokens, scores = self._filtered(logits)
        # The argmax of scores / temperature + noise, without dividing by a number that may be tiny.
        return int(tokens[np.argmax(scores + self.temperature * gumbel(self.seed, len(history), tokens))])

    def _penalised(self, logits: Logits, history: Sequence[int]) -> Logits:
        if self.repeat_penalty == 1 and not self.presence_penalty and not self.frequency_penalty:
            return logits
        tokens, counts = np.unique(np.array(history[-PENALTY_WINDOW:], np.intp), return_counts=True)
        seen = logits[tokens]
        scaled = np.where(seen > 0, seen / self.repeat_penalty, seen * self.repeat_penalty)
        logits = logits.copy()
        logits[tokens] = scaled - counts * self.frequency_penalty - self.presence_penalty
        return logits

    def _filtered(self, logits: Logits) -> tuple[NDArray[np.intp], NDArray[np.float64]]:
        """The tokens still in the running, likeliest first, and their logits less the top one."""
        tokens = likeliest(logits, self.top_k or len(logits))
        scores = logits[tokens].astype(np.float64) - logits[tokens[0]]
        weights = np.exp(scores)
        keep = int(np.count_nonzero(weights >= self.min_p))
        if self.top_p < 1:
            total = np.cumsum(weights)
            keep = min(keep, int(np.searchsorted(total, self.top_p * total[-1])) + 1)
        return tokens[:keep], scores[:keep]


def likeliest(logits: Logits, count: int) -> NDArray[np.intp]:
    """The ids of the `count` highest logits, highest first. Of equals, the lower id comes first."""
    best = np.argmax(logits)
    if not np.isfinite(logits[best]):
        raise RunError("A model's scores are not numbers, so its file is damaged: download it again.")
    if count == 1:
        return np.array([best])
    whole = len(logits) // _GROUPS * _GROUPS
    if whole and count < _GROUPS:
        # `count` different groups each hold a logit at least this high, so no lower one can qualify.
        floor = np.partition(logits[:whole].reshape(-1, _GROUPS).max(axis=0), -count)[-count]
        candidates = np.flatnonzero(logits >= floor)
    else:
        candidates = np.arange(len(logits))
    return candidates[np.argsort(-logits[candidates], kind="stable")[:count]]
