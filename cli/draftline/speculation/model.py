"""What the loop needs from a model, and the bookkeeping of what its cache holds."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]


class Model(Protocol):
    """A language model with a cache of the tokens that it has read."""

    context_size: int
    vocab_size: int

    def extend(self, tokens: Sequence[int], start: int, outputs: int) -> Logits:
        """Read `tokens` from position `start`, the cache's end, and score the last `outputs` of them.

        The rows are valid until the next call. After an exception the cache may hold anything.
        """
        ...

    def truncate(self, length: int) -> bool:
        """Forget all but the first `length` tokens. False if it cannot; 0 always works."""
        ...


class CachedModel:
    """Scores whole histories, reading only what the cache lacks. Rollback is just a shorter history."""

    def __init__(self, model: Model) -> None:
        self.context_size = model.context_size
        self.vocab_size = model.vocab_size
        self._model = model
        self._tokens: list[int] = []

    def score(self, tokens: Sequence[int], outputs: int) -> Logits:
        """The logits that follow each of the last `outputs` tokens."""
        start = self.rewind(tokens[: len(tokens) - outputs])
        fresh = tokens[start:]
        try:
            logits = self._model.extend(fresh, start, outputs)
            self._tokens += fresh
        except BaseException:
            self.clear()
            raise
        return logits

    def rewind(self, tokens: Sequence[int]) -> int:
        """Drop whatever is not a prefix of `tokens`, and return how many are left."""
        shared = _shared_length(self._tokens, list(tokens))
        del self._tokens[shared:]
        if not self._model.truncate(shared):
            self.clear()
        return len(self._tokens)

    def clear(self) -> None:
        self._tokens = []
        self._model.truncate(0)


def _shared_length(first: list[int], second: list[int]) -> int:
    # Bisecting on list comparisons, which run in C, beats walking a long context token by token.
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low
