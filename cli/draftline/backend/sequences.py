"""Keeps each slot's tree of tokens in llama.cpp's cache, where a token sees those that share its sequence.

A slot's trunk is a sequence. Each further leaf has a sequence of its own, which all of its ancestors carry
too. Sharing a prefix, or keeping a branch, only adds a sequence to cells: nothing is copied.
"""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import NamedTuple

import llama_cpp

from draftline.decoding.model import MAX_WIDTH, Read

SEQUENCES = 256
"""The most sequences that llama.cpp allows."""
SCRATCH = 0
"""Cells are saved and restored through this sequence, as a saved state omits those from `n_seq_max` up."""


class Place(NamedTuple):
    position: int
    sequences: list[int]
    """The token's own sequence comes first, because llama.cpp makes the mask from that one."""


@dataclass
class _Tree:
    """One slot. Its cells are numbered in the order that they were read, wherever llama.cpp has put them."""

    trunk: list[int]
    settled: int = 0
    places: list[Place] = field(default_factory=list)
    """The place of each cell after the first `settled`, which form a plain chain."""
    tips: dict[int, int] = field(default_factory=dict)
    """The last cell of each sequence in use."""
    parked: dict[int, int] = field(default_factory=dict)
    """For each idle sequence, the length of the prefix that it stays on. Adding it again would be slow."""

    def place_of(self, cell: int) -> Place:
        return self.places[cell - self.settled] if cell >= self.settled else Place(cell, self.trunk)

    def settle(self, length: int) -> None:
        self.settled, self.places, self.tips = length, [], {self.trunk[0]: length - 1}

    def settle_chain(self, length: int) -> None:
        """Marks the first `length` cells, which must be a chain, as settled. The tree after them stays."""
        self.settled, self.places = length, self.places[length - self.settled :]


class Sequences:
    """Implements the slot methods of `decoding.model.Model`. A slot's number is its trunk's sequence."""

    most_slots = most_busy = 96
    longest_shared_draft = MAX_WIDTH

    def __init__(self, context: llama_cpp.llama_context_p, window: int) -> None:
        self._context = context
        self._memory = llama_cpp.llama_get_memory(context)
        # llama.cpp overwrites a cell that a sliding window has passed, unless the cell has two sequences. A
        # rollback may need that cell, so with a window each trunk is two sequences.
        self._trunk_size = 2 if window else 1
        self._free = list(reversed(range(SCRATCH + 1, SEQUENCES)))
        self._trees: dict[int, _Tree] = {}

    @property
    def spare_leaves(self) -> int:
        return len(self._free) + sum(len(tree.parked) for tree in self._trees.values())

    def open_slot(self) -> int:
        tree = _Tree([self._take() for _ in range(self._trunk_size)])
        tree.settle(0)
        self._trees[tree.trunk[0]] = tree
        return tree.trunk[0]

    def close_slot(self, slot: int) -> None:
        self.clear(slot)
        tree = self._trees.pop(slot)
        self._free += [*tree.parked, *tree.trunk]

    def usable(self, slot: int, length: int) -> int:
        return length

    def share(self, source: int, target: int, length: int) -> None:
        self.clear(target)
        self._append(self._trees[target], source, length)

    def cut(self, read: Read) -> int:
        """Returns 0: here no tokens need a pass of their own. Compare `Checkpoints.cut`."""
        return 0

    def batches(self, reads: Sequence[Read]) -> list[list[Read]]:
        """Returns the reads that llama.cpp can run together, which here are all of them."""
        return [[*reads]]

    def rest(self, slot: int) -> None:
        """Does nothing, as an idle slot keeps its cells until it is closed."""

    @contextmanager
    def prefix(self, slot: int, length: int) -> Iterator[int]:
        """Lends a sequence that holds just the first `length` cells of a slot, which must be a chain."""
        if length == self._trees[slot].settled:
            yield slot
            return
        self._copy(slot, sequence := self._take(), 0, length)
        try:
            yield sequence
        finally:
            self._give_back(sequence)

    @contextmanager
    def spare(self, count: int) -> Iterator[list[int]]:
        """Lends that many empty sequences, or none if there are too few."""
        lent = self._free[-count:] if len(self._free) >= count else []
        try:
            yield lent
        finally:
            for sequence in lent:
                self._remove(sequence, 0)

    def make_room(self, width: int) -> None:
        """Is called before each pass. It does nothing here, as the scheduler has already made room."""

    def note_read(self, read: Read) -> None:
        """Is called for each read of a pass that ran to its end."""

    def note_abort(self) -> None:
        """Is called after a pass that was ended early."""

    def place(self, slot: int, start: int, parents: Sequence[int]) -> list[Place]:
        """Returns the position and sequences of a pass's tokens, which become the cells from `start` on."""
        tree = self._trees[slot]
        if start != tree.settled + len(tree.places):
            raise ValueError(f"cell {start} is not the end of the slot")
        for cell, parent in enumerate(parents, start):
            if not tree.settled - 1 <= parent < cell:
                raise ValueError(f"cell {cell} cannot hang from cell {parent}")
            position, (sequence, *_) = tree.place_of(parent)
            if tree.tips[sequence] != parent:
                sequence = self._fork(tree, parent, start, parents)
            tree.tips[sequence] = cell
            tree.places.append(Place(position + 1, [*tree.trunk] if sequence == slot else [sequence]))
        return tree.places[start - tree.settled :]

    def keep(self, slot: int, length: int, path: Sequence[int]) -> int | None:
        """Keep the first `length` cells, then those of `path`. Returns how many, or None if it cannot."""
        tree = self._trees[slot]
        if length == tree.settled and not tree.places:
            return length
        kept, source = length + len(path), tree.place_of(path[-1]).sequences[0] if path else slot
        removed = [self._remove(sequence, kept if source == slot else length) for sequence in tree.trunk]
        for sequence in tree.trunk if source != slot else ():
            self._copy(source, sequence, length, kept)
        for sequence, prefix in tree.parked.items():
            if prefix > length:
                self._remove(sequence, length)
                tree.parked[sequence] = length
        for sequence in tree.tips.keys() - {slot}:
            tree.parked[sequence] = min(tree.settled, length)
            self._remove(sequence, tree.parked[sequence])
        tree.settle(kept)
        return kept if all(removed) else None

    def clear(self, slot: int) -> None:
        tree = self._trees[slot]
        tree.parked = dict.fromkeys([*tree.parked, *tree.tips.keys() - {slot}], 0)
        for sequence in (*tree.trunk, *tree.parked):
            self._remove(sequence, 0)
        tree.settle(0)

    def save(self, slot: int, start: int, end: int) -> bytes | None:
        """Saves cells `start` to `end`. That must fit in any sliding window: llama.cpp omits older cells."""
        self._copy(slot, SCRATCH, start, end)
        state = read_state(self._context, SCRATCH)
        self._remove(SCRATCH, 0)
        return state

    def restore(self, slot: int, end: int, state: bytes) -> bool:
        if restored := write_state(self._context, SCRATCH, state):
            self._append(self._trees[slot], SCRATCH, end)
        self._remove(SCRATCH, 0)
        return restored

    def _append(self, tree: _Tree, source: int, end: int) -> None:
        for sequence in tree.trunk:
            self._copy(source, sequence, tree.settled, end)
        tree.settle(end)

    def _fork(self, tree: _Tree, parent: int, start: int, parents: Sequence[int]) -> int:
        """Returns a new sequence that holds `parent` and its ancestors."""
        sequence, prefix = tree.parked.popitem() if tree.parked else (self._take(), 0)
        tree.tips[sequence] = parent
        while parent >= start:
            tree.place_of(parent).sequences.append(sequence)
            parent = parents[parent - start]
        position, (source, *_) = tree.place_of(parent)
        self._copy(source, sequence, prefix, position + 1)
        return sequence

    def _take(self) -> int:
        """Returns an empty sequence, and reclaims a parked one if none is free."""
        for tree in self._trees.values():
            if tree.parked and not self._free:
                self._give_back(tree.parked.popitem()[0])
        if not self._free:
            raise ValueError("the trees have too many leaves")
        return self._free.pop()

    def _give_back(self, sequence: int) -> None:
        self._remove(sequence, 0)
        self._free.append(sequence)

    def _copy(self, source: int, target: int, start: int, end: int) -> None:
        llama_cpp.llama_memory_seq_cp(self._memory, source, target, start, end)

    def _remove(self, sequence: int, position: int) -> bool:
        return bool(llama_cpp.llama_memory_seq_rm(self._memory, sequence, position, -1))


def read_state(context: llama_cpp.llama_context_p, sequence: int, *, partial: bool = False) -> bytes | None:
    """A `partial` state has only the recurrent layers, or only those with a sliding window."""
    flags = llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY if partial else 0
    state = (ctypes.c_uint8 * llama_cpp.llama_state_seq_get_size_ext(context, sequence, flags))()
    written = llama_cpp.llama_state_seq_get_data_ext(context, state, len(state), sequence, flags)
    return bytes(state) if written == len(state) else None


def write_state(
    context: llama_cpp.llama_context_p, sequence: int, state: bytes, *, partial: bool = False
) -> bool:
    flags = llama_cpp.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY if partial else 0
    source = ctypes.cast(ctypes.c_char_p(state), ctypes.POINTER(ctypes.c_uint8))
    return bool(llama_cpp.llama_state_seq_set_data_ext(context, source, len(state), sequence, flags))
