"""What the scheduler needs from a language model. `backend.context.Context` is the real one."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]
States = NDArray[np.float32]
"""Hidden states, a row for each token."""

MAX_WIDTH = 256
"""The most rows that a pass can score: one committed token and the largest draft."""


class AbortedError(Exception):
    """A pass was ended early because nobody wants its result."""


class Read(NamedTuple):
    """One slot's part of a pass. A slot numbers its cells from 0, in the order that it read them."""

    slot: int
    tokens: Sequence[int]
    start: int
    """The cell of the first token, which must be the slot's end."""
    outputs: int
    """How many of the last tokens to score."""
    parents: Sequence[int]
    """The cell that each token follows. Of the cells that `truncate` last kept, only the last may branch."""
    more: bool = False
    """Whether this is a chunk of a prompt that goes on."""
    states: States | None = None
    """For a head."""

    def part(self, first: int, end: int) -> "Read":
        outputs = max(end - max(first, len(self.tokens) - self.outputs), 0)
        tokens, parents = self.tokens[first:end], self.parents[first:end]
        states = None if self.states is None else self.states[first:end]
        return Read(self.slot, tokens, self.start + first, outputs, parents, states=states)


class Model(Protocol):
    """It has one cache. Each text in that has a slot, and each token a cell."""

    context_size: int
    """The most cells of one slot."""
    cells: int
    """The most cells of all the slots, counting a shared one once."""
    most_slots: int
    vocab_size: int
    chunk_size: int
    """Tokens in a pass that reads a prompt at full speed."""
    can_branch: bool
    """Whether it reads trees and shares cells. If not, it has one slot and reads chains."""

    @property
    def spare_leaves(self) -> int:
        """How many more branches the trees of all the slots can have."""
        ...

    def open_slot(self) -> int: ...

    def close_slot(self, slot: int) -> None: ...

    def usable(self, slot: int, length: int) -> int:
        """The most of a slot's first `length` cells that a text could go on from.

        It is fewer if a sliding window has passed them.
        """
        ...

    def share(self, source: int, target: int, length: int) -> None:
        """Let `target` hold the first `length` cells of `source`, which are usable, and nothing else."""

    def extend(self, reads: Sequence[Read]) -> Logits:
        """One pass. Returns the scored rows of all the reads, which are valid until the next call.

        After an exception the cache may hold anything, but `AbortedError` spares the cells before each read.
        """
        ...

    def truncate(self, slot: int, length: int, path: Sequence[int] = ()) -> int:
        """Keep only the first `length` cells, which are a chain, and those of `path`, which go on from it.

        Returns how many are left. That may be fewer than were asked for.
        """
        ...

    def save(self, slot: int, start: int, end: int) -> bytes | None:
        """The content of some cells of a chain, or None if it cannot be had."""
        ...

    def restore(self, slot: int, end: int, state: bytes) -> bool:
        """Add what `save` gave to a slot that ends where that starts. Returns whether it could."""
        ...
