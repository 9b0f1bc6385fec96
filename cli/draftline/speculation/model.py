"""What the loop needs from a model, and the bookkeeping of what its cache holds."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]

MAX_WIDTH = 256
"""The most rows that a pass can score: one committed token and the largest draft."""


class Model(Protocol):
    """A language model with a cache, in which each token that it reads takes the next cell."""

    context_size: int
    vocab_size: int
    can_branch: bool
    """Whether it reads trees, or only chains."""

    def extend(
        self, tokens: Sequence[int], start: int, outputs: int, parents: Sequence[int] | None = None
    ) -> Logits:
        """Read `tokens` into the cells from `start`, the cache's end, and score the last `outputs` of them.

        Each follows the cell in `parents`, or else the one before it. Nothing branches off the cells that
        `truncate` last kept, but for the last of them. The rows are valid until the next call. After an
        exception the cache may hold anything, but Ctrl-C spares the chain before `start`.
        """
        ...

    def truncate(self, length: int, path: Sequence[int] = ()) -> int:
        """Keep only the first `length` cells, which are a chain, and those of `path`, which go on from it.

        Returns how many are left, at the start of the cache. That may be fewer than were asked for.
        """
        ...


class CachedModel:
    """Scores whole histories, reading only what the cache lacks. Rollback is just another history.

    A tree hangs from the history's last token, which is row 0. Each of its tokens takes the next row, and
    names its parent by row.
    """

    def __init__(self, model: Model) -> None:
        self.context_size = model.context_size
        self.vocab_size = model.vocab_size
        self.can_branch = model.can_branch
        self.width = 0
        """How many tokens the last pass read."""
        self._model = model
        self._history: list[int] = []
        self._rows: dict[tuple[int, int], int] = {}
        """The tree in the cache, by parent and token."""

    def score(
        self, history: Sequence[int], outputs: int, tokens: Sequence[int] = (), parents: Sequence[int] = ()
    ) -> Logits:
        """The logits that follow each of the history's last `outputs` tokens, then each token of a tree."""
        start = self.rewind(history[: len(history) - outputs])
        return self._read(history[start:], outputs, tokens, parents)

    def grow(self, tokens: Sequence[int], parents: Sequence[int]) -> Logits:
        """Add to the tree that was scored last, and score only what is new."""
        return self._read((), 0, tokens, parents)

    def rewind(self, history: Sequence[int]) -> int:
        """Drop whatever is not a prefix of `history`, and return how many tokens are left."""
        length = _shared_length(self._history, list(history))
        path: list[int] = []
        root, row = length - 1, 0
        for token in history[length : length + len(self._rows)] if length == len(self._history) else ():
            if not (row := self._rows.get((row, token), 0)):
                break
            if root + row == length and not path:
                length += 1
            else:
                path.append(root + row)
        self._history, self._rows = [], {}  # In case of Ctrl-C halfway: the next call then clears the cache.
        self._history = list(history[: self._model.truncate(length, path)])
        return len(self._history)

    def clear(self) -> None:
        self._history, self._rows = [], {}
        self._model.truncate(0)

    def _read(
        self, chain: Sequence[int], outputs: int, tokens: Sequence[int], parents: Sequence[int]
    ) -> Logits:
        length = len(self._history)
        root = length + len(chain) - 1
        cells = [*range(length - 1, root), *(root + parent for parent in parents)]
        try:
            logits = self._model.extend(
                [*chain, *tokens], length + len(self._rows), outputs + len(tokens), cells
            )
            self._history += chain
            for node in zip(parents, tokens, strict=True):
                self._rows[node] = len(self._rows) + 1
        except KeyboardInterrupt:
            self.rewind(self._history[:length])
            raise
        except BaseException:
            self.clear()
            raise
        self.width = len(cells)
        return logits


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
