"""What the scheduler needs from a language model. `backend.context.Context` is the real one."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol, TypeGuard, overload

import numpy as np
from numpy.typing import NDArray

Logits = NDArray[np.float32]
States = NDArray[np.float32]
"""Hidden states, a row for each token."""
DeviceStates = NDArray[np.int32]
"""Hidden states that are still on a GPU: the number of each one's row in the main model's last pass."""

MAX_WIDTH = 256
"""The most rows that a pass can score: one committed token and the largest draft."""


class LazyRows:
    """Rows of logits that are copied from a GPU only when they are used. `np.asarray` copies them all."""

    def __init__(self, fetch: Callable[[range], Logits], rows: range) -> None:
        self._fetch, self._rows = fetch, rows

    def __len__(self) -> int:
        return len(self._rows)

    @overload
    def __getitem__(self, which: int) -> Logits: ...
    @overload
    def __getitem__(self, which: slice) -> "LazyRows": ...
    def __getitem__(self, which: int | slice) -> "Logits | LazyRows":
        if isinstance(which, slice):
            assert which.step is None
            return LazyRows(self._fetch, self._rows[which])
        row = self._rows[which]
        return self._fetch(range(row, row + 1)).reshape(-1)

    def __array__(self, dtype: None = None, copy: bool | None = None) -> Logits:
        return np.array(self._fetch(self._rows), dtype, copy=copy)


Rows = Logits | LazyRows


def are_on_device(states: States | DeviceStates) -> TypeGuard[DeviceStates]:
    return states.ndim == 1


class AbortedError(Exception):
    """A pass was ended early, because all its requests were cancelled."""


class Read(NamedTuple):
    """One slot's part of a pass. A slot numbers its cells from 0, in the order that it read them."""

    slot: int
    tokens: Sequence[int]
    start: int
    """The cell of the first token, which must be the slot's end."""
    outputs: int
    """How many of the last tokens to score."""
    parents: Sequence[int]
    """The cell that each token follows. Among the cells that `truncate` kept, only the last may branch."""
    more: bool = False
    """Whether this is a chunk of a prompt that goes on."""
    states: States | DeviceStates | None = None
    """The hidden states that go with the tokens, if the model is a draft head."""
    padding: int = 0
    """How many of the tokens, after the scored ones, only fill up a recurrent model's pass."""

    def padded(self, width: int) -> "Read":
        """The read must be a chain."""
        padding, parents = width - len(self.tokens), range(self.start - 1, self.start + width - 1)
        return self._replace(tokens=[*self.tokens, *[0] * padding], parents=parents, padding=padding)

    def part(self, first: int, end: int) -> "Read":
        outputs = max(end - max(first, len(self.tokens) - self.outputs), 0)
        tokens, parents = self.tokens[first:end], self.parents[first:end]
        states = None if self.states is None else self.states[first:end]
        return Read(self.slot, tokens, self.start + first, outputs, parents, self.more, states)


class Model(Protocol):
    """A model with one KV cache, in which each text has a slot and each token has a cell."""

    context_size: int
    """The most cells that one slot can hold."""
    cells: int
    """The most cells that all the slots can hold together. A shared cell counts once."""
    most_slots: int
    most_busy: int
    """How many slots can be in use at once."""
    vocab_size: int
    chunk_size: int
    """How many tokens a pass needs in order to read a prompt at full speed."""
    can_branch: bool
    """Whether it reads trees and shares cells. If not, it reads chains, and parks idle slots itself."""
    longest_shared_draft: int
    """The longest draft that does not need a pass of its own."""
    was_cold: bool
    """Whether the last pass was a GPU's first of its width. It may have stopped to compile or to allocate."""

    @property
    def spare_leaves(self) -> int:
        """How many more branches the trees of all the slots can have."""
        ...

    def open_slot(self) -> int: ...

    def close_slot(self, slot: int) -> None: ...

    def rest(self, slot: int) -> None:
        """Says that a slot is idle, until it is next used."""

    def usable(self, slot: int, length: int) -> int:
        """Returns how many of a slot's first `length` cells a text could continue from.

        That is fewer than `length` if a sliding window has dropped some of them.
        """
        ...

    def share(self, source: int, target: int, length: int) -> None:
        """Replaces `target`'s content with the first `length` cells of `source`, which must be usable."""

    def extend(self, reads: Sequence[Read]) -> Rows:
        """Runs one pass. Returns the scored rows of all the reads, which are valid until the next call.

        After an exception the cache may hold anything, except that `AbortedError` keeps all earlier cells.
        """
        ...

    def truncate(self, slot: int, length: int, path: Sequence[int] = ()) -> int:
        """Keeps only the first `length` cells, which form a chain, and the cells of `path` that continue it.

        Returns how many are left, which may be fewer than were asked for.
        """
        ...

    def save(self, slot: int, start: int, end: int) -> bytes | None:
        """Returns the content of a chain's cells from `start` to `end`, or None if they cannot be saved."""
        ...

    def restore(self, slot: int, end: int, state: bytes) -> bool:
        """Appends saved cells to a slot, which must end where they start. Returns whether that worked."""
        ...
