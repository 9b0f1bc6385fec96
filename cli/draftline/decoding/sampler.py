"""Picks a token, in llama.cpp's order: biases, penalties, grammar, top-k, top-p, min-p, temperature.

llama.cpp's own samplers keep a history and a random stream, both of which would need rolling back. This
one is a pure function of the logits and the history, so it cannot record a rejected token.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from draftline.decoding.constraint import Constraint
from draftline.decoding.model import Logits
from draftline.decoding.noise import gumbel
from draftline.errors import RunError

PENALTY_WINDOW = 64

_GROUPS = 1024
_FIRST_LOOK, _NEGLIGIBLE = 48, 0.01


class Shortlist(NamedTuple):
    """The likeliest tokens of a row, likeliest first, and their logits minus the highest logit."""

    tokens: NDArray[np.intp]
    scores: NDArray[np.float64]

    def top(self, count: int) -> "Shortlist":
        return Shortlist(self.tokens[:count], self.scores[:count])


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
    biases: tuple[NDArray[np.intp], NDArray[np.float32]] | None = None
    """Some tokens, and what is added to their logits."""
    constraint: Constraint | None = None

    def pick(self, logits: Logits, history: Sequence[int]) -> int:
        """Returns the token that follows `history`."""
        return self.draw(self.candidates(logits, history), len(history))

    def candidates(self, logits: Logits, history: Sequence[int], position: int | None = None) -> Shortlist:
        """Returns the tokens that pass every filter, and so can be picked."""
        count = (self.top_k or len(logits)) if self.temperature else 1
        return self.filtered(self.shortlist(logits, history, count, position))

    def shortlist(
        self, logits: Logits, history: Sequence[int], count: int, position: int | None = None
    ) -> Shortlist:
        """Returns the `count` likeliest tokens, after the biases, the penalties and the grammar.

        If `position` gives the history's full length, its last `PENALTY_WINDOW` tokens are enough.
        """
        logits = self.penalised(logits, history)
        if self.constraint:
            allows = partial(self.constraint.allows, history, len(history) if position is None else position)
            tokens = self._likeliest_allowed(logits, count, allows)
        else:
            tokens = likeliest(logits, count)
        scores = logits[tokens].astype(np.float64)
        return Shortlist(tokens, scores - scores[0])

    def _likeliest_allowed(
        self, logits: Logits, count: int, allows: Callable[[NDArray[np.intp]], NDArray[np.bool_]]
    ) -> NDArray[np.intp]:
        """Grammar checks are slow, so this tries the likeliest tokens first, and stops far below min-p."""
        least = self.min_p * _NEGLIGIBLE if self.temperature else 1
        for looked_at in (_FIRST_LOOK, _GROUPS - 1):
            tokens = likeliest(logits, looked_at)
            allowed = tokens[allows(tokens)]
            if len(allowed) >= count or (
                len(allowed) and np.exp(logits[tokens[-1]] - logits[allowed[0]]) <= least
            ):
                return allowed[:count]
        allowed = np.flatnonzero(allows(np.arange(len(logits))))
        # A dead end is an error only once it is committed, and this row may follow a token that is rejected.
        return allowed[likeliest(logits[allowed], count)] if len(allowed) else tokens[:1]

    def penalised(self, logits: Logits, history: Sequence[int]) -> Logits:
        if self.biases:
            known = self.biases[0] < len(logits)
            logits = logits.copy()
            logits[self.biases[0][known]] += self.biases[1][known]
        if self.repeat_penalty == 1 and not self.presence_penalty and not self.frequency_penalty:
            return logits
        tokens, counts = np.unique(np.array(history[-PENALTY_WINDOW:], np.intp), return_counts=True)
        known = tokens < len(logits)  # A draft's vocabulary may be padded less than the main model's.
        tokens, counts = tokens[known], counts[known]
        seen = logits[tokens]
        scaled = np.where(seen > 0, seen / self.repeat_penalty, seen * self.repeat_penalty)
        logits = logits.copy()
        logits[tokens] = scaled - counts * self.frequency_penalty - self.presence_penalty
        return logits

    def filtered(self, shortlist: Shortlist) -> Shortlist:
        if not self.temperature:
            return shortlist.top(1)
        weights = np.exp(shortlist.scores[: self.top_k or None])
        keep = int(np.count_nonzero(weights >= self.min_p))
        if self.top_p < 1:
            total = weights.cumsum()
            keep = min(keep, int(total.searchsorted(self.top_p * total[-1])) + 1)
        return shortlist.top(keep)

    def draw(self, candidates: Shortlist, position: int) -> int:
        winner = self.perturbed(candidates, position).argmax() if len(candidates.tokens) > 1 else 0
        return int(candidates.tokens[winner])

    def perturbed(self, shortlist: Shortlist, position: int) -> NDArray[np.float64]:
        """Returns values that rank like `scores / temperature + noise`, with no division to overflow."""
        if not self.temperature:
            return shortlist.scores
        return shortlist.scores + self.temperature * gumbel(self.seed, position, shortlist.tokens)

    def probabilities(self, candidates: Shortlist) -> NDArray[np.float64]:
        with np.errstate(over="ignore"):
            weights = np.exp(candidates.scores / (self.temperature or 1))
        return np.asarray(weights / weights.sum())


def likeliest(logits: Logits, count: int) -> NDArray[np.intp]:
    """Returns the ids of the `count` highest logits, highest first. The lower id wins a tie."""
    if count == 1:
        best = logits.argmax()
        _check(logits[best])
        return np.array([best])
    if count < _GROUPS <= len(logits):
        # One walk finds each group's peak, and no winner is below the `count` highest peaks.
        whole = len(logits) // _GROUPS * _GROUPS
        peaks = logits[:whole].reshape(-1, _GROUPS).max(axis=0)
        if whole < len(logits):
            np.maximum(peaks[: len(logits) - whole], logits[whole:], out=peaks[: len(logits) - whole])
        peaks.sort()
        _check(peaks[-1])
        candidates: NDArray[np.intp] = (logits >= peaks[-count]).nonzero()[0]
        return candidates[(-logits[candidates]).argsort(kind="stable")[:count]]
    _check(logits.max())
    return np.argsort(-logits, kind="stable")[:count]


def _check(highest: float) -> None:
    if not -np.inf < highest < np.inf:
        raise RunError("A model's scores are not numbers, so its file is damaged: download it again.")
