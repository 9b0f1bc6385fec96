"""Lists the tokens that a draft model scores, as its output matrix is large and most rows never win.

A tokenizer numbers its tokens roughly from the commonest down, so the first ids stand in for the frequency
table of FR-Spec (arXiv 2502.14856). Every token of the text so far is added to them. Text in another language
keeps bringing tokens that are not listed, and while it does, the whole vocabulary is scored.
"""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

_MOST_COMMON, _ROOM_FOR_OTHERS = 2**15, 2**13
_LARGEST_SHARE = 0.75  # A list with more of the vocabulary than this is not worth its misses.
# The list is used while its miss rate, averaged over about `_MEMORY` tokens, is below `_MOST_MISSED`.
_MOST_MISSED, _MEMORY = 0.06, 50

Limit = Callable[[int, NDArray[np.int32]], None]
"""Takes the largest size that the list can reach, and the token ids to score now. An empty list means all."""


class LikelyTokens:
    """`always` are tokens that may come at any time whatever their ids, such as the end of a turn."""

    def __init__(self, vocab_size: int, always: Iterable[int], limit: Limit) -> None:
        self._limit = limit
        common = min(_MOST_COMMON, vocab_size)
        others = sorted({token for token in always if common <= token < vocab_size})
        self._start = np.array([*range(common), *others], np.int32)
        self._rows = np.empty(len(self._start) + _ROOM_FOR_OTHERS, np.int32)
        self._listed = np.zeros(vocab_size, np.bool_)
        self._saves_enough = len(self._start) < _LARGEST_SHARE * vocab_size
        self.forget()

    def forget(self) -> None:
        self._count, self._missed = len(self._start), 0.0
        self._in_force: int | None = None
        """How many rows the model was last given. Giving them again would copy them all."""
        self._rows[: self._count] = self._start
        self._listed.fill(False)
        self._listed[self._start] = True

    def follow(self, tokens: Sequence[int]) -> None:
        """Adds the text's new tokens to the list, and turns the list on or off by how often it has missed."""
        for token in tokens:
            missed = not self._listed[token]
            self._missed += (missed - self._missed) / _MEMORY
            if missed and self._count == len(self._rows):
                rate = self._missed
                self.forget()
                self._missed = rate
            if missed:
                self._rows[self._count], self._listed[token] = token, True
                self._count += 1
        in_use = self._saves_enough and self._missed < _MOST_MISSED
        self._give(self._count if in_use else 0)

    def score_all(self) -> None:
        """Scores the whole vocabulary until the next `follow`."""
        self._give(0)

    def _give(self, count: int) -> None:
        if count != self._in_force:
            self._in_force = count
            self._limit(len(self._rows), self._rows[:count])
