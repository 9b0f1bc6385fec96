"""Keeps the cache of a model's sliding-window layers small.

Those layers have cells of their own, for a few windows only. When the cells run short, the oldest positions
are dropped, except for two windows of each slot: its latest, and the one at the end of its latest prompt, to
which the next turn of a chat will roll back. While there is room, it keeps those of its `_Landmarks` too. A
slot can roll back to any position whose window is whole.
"""

from collections.abc import Iterator, Sequence, Set
from dataclasses import dataclass

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from draftline.backend.layout import WINDOW_SLACK
from draftline.backend.sequences import SCRATCH, Sequences, read_state, write_state
from draftline.decoding.model import Read
from draftline.errors import RunError

_PROMPT = 16
"""A read with more unscored tokens than this is part of a prompt."""
_LONG_MESSAGE = 512
_DROPPED_AHEAD = 128
"""Dropping scans the whole cache, so up to this many extra cells are dropped each time."""


@dataclass
class _Landmarks:
    """Positions of one slot that a later prompt is likely to go on from. 0 stands for none."""

    preamble: int = 0
    """The end of the first long message, which an agent's other conversations have too."""
    turn: int = 0
    """The end of the latest prompt that was no mere continuation. Templates drop the reasoning after it."""
    prompt: int = 0
    is_turn_open: bool = True

    def up_to(self, length: int) -> "_Landmarks":
        is_far = length < self.prompt - WINDOW_SLACK
        preamble, turn = (
            min(one, length) * (one < length + WINDOW_SLACK) for one in (self.preamble, self.turn)
        )
        return _Landmarks(preamble, turn, min(self.prompt, length), self.is_turn_open or is_far or not length)


class WindowedSequences(Sequences):
    def __init__(
        self,
        context: llama_cpp.llama_context_p,
        window: int,
        cells: int,
        widest: int,
        context_size: int,
        message_ends: Set[int],
    ) -> None:
        super().__init__(context, window)
        self._window, self._context_size, self._message_ends = window, context_size, message_ends
        self._cells = cells - 1  # `_drop` needs one.
        self.most_slots = min(max((cells - widest - window) // (window + WINDOW_SLACK), 1), self.most_slots)
        self._gone: dict[int, NDArray[np.bool_]] = {}
        """For each slot, whether each position has been dropped."""
        self._marks: dict[int, _Landmarks] = {}
        """The slot that read a prompt longest ago comes first."""
        self._tail = self._take()
        self._one_cell: tuple[int, bytes] | None = None
        """A position, which is never dropped, and the saved state of one cell there: see `_drop`."""

    def open_slot(self) -> int:
        slot = super().open_slot()
        self._gone[slot], self._marks[slot] = np.zeros(self._context_size, np.bool_), _Landmarks()
        return slot

    def close_slot(self, slot: int) -> None:
        super().close_slot(slot)
        del self._gone[slot], self._marks[slot]

    def usable(self, slot: int, length: int) -> int:
        if not self._gone[slot][max(length - self._window, 0) : length].any():
            return length
        gone = np.flatnonzero(self._gone[slot][:length])
        return int(gone[np.diff(gone, prepend=-self._window - 1) > self._window][-1])

    def share(self, source: int, target: int, length: int) -> None:
        super().share(source, target, length)
        self._gone[target][:length] = self._gone[source][:length]
        self._marks[target] = self._marks[source].up_to(length)
        self._marks[target].prompt = length

    def keep(self, slot: int, length: int, path: Sequence[int]) -> int | None:
        kept = super().keep(slot, length, path)
        if kept and (usable := self.usable(slot, kept)) < kept:
            kept = super().keep(slot, usable, ())
        self._gone[slot][kept or 0 :] = False
        self._marks[slot] = self._marks[slot].up_to(kept or 0)
        return kept

    def clear(self, slot: int) -> None:
        super().clear(slot)
        self._gone[slot][:], self._marks[slot] = False, _Landmarks()

    def note_read(self, read: Read) -> None:
        known = len(read.tokens) - read.outputs
        if known > _PROMPT:
            self._marks[read.slot] = marks = self._marks.pop(read.slot)
            marks.prompt = read.start + known
            ends = (
                at for at, token in enumerate(read.tokens[:known], read.start) if token in self._message_ends
            )
            marks.preamble = marks.preamble or next((at for at in ends if at > _LONG_MESSAGE), 0)
            marks.turn = marks.prompt if marks.is_turn_open else marks.turn
        if read.outputs:
            self._marks[read.slot].is_turn_open = False
        if known:  # No branch starts at these tokens, so a long prompt's early cells can be dropped.
            self._trees[read.slot].settle_chain(read.start + known)

    def save(self, slot: int, start: int, end: int) -> bytes | None:
        state = super().save(slot, start, end)
        return state and self._gone[slot][start:end].tobytes() + state

    def restore(self, slot: int, end: int, state: bytes) -> bool:
        start = self._trees[slot].settled
        self.make_room(end - start)
        if restored := super().restore(slot, end, state[end - start :]):
            self._gone[slot][start:end] = np.frombuffer(state, np.bool_, end - start)
        return restored

    def make_room(self, width: int) -> None:
        held = sum(
            tree.settled + len(tree.places) - np.count_nonzero(self._gone[slot])
            for slot, tree in self._trees.items()
        )
        if (short := int(held) + width - self._cells) <= 0:
            return
        victims: dict[int, list[int]] = {}
        for slot, positions, is_spare in self._droppable():
            wanted = short + _DROPPED_AHEAD if is_spare else short
            if taken := positions[: max(wanted, 0)].tolist():
                victims.setdefault(slot, []).extend(taken)
                short -= len(taken)
        for slot, dropped in victims.items():
            self._drop(slot, dropped)

    def _droppable(self) -> Iterator[tuple[int, NDArray[np.intp], bool]]:
        """Yields (slot, positions, is_spare), least useful first. Spare positions have no foreseen use."""
        spare, marked, slack, reach = [], [], [], self._window + WINDOW_SLACK
        for slot, marks in self._marks.items():
            tree = self._trees[slot]
            held = np.flatnonzero(~self._gone[slot][: max(tree.settled - self._window, 0)])
            if len(held):
                self._one_cell = self._one_cell or (int(held[0]), self._cell_state(slot, int(held[0])))
                held = held[held != self._one_cell[0]]
            windows = []
            for end in (tree.settled, marks.prompt, marks.turn, marks.preamble):
                windows.append((slot, held[is_near := (held >= end - reach) & (held < end)], False))
                held = held[~is_near]
            spare.append((slot, held, True))
            marked += windows[:0:-1]
            slack.append(windows[0])
        yield from (*spare, *marked, *slack)

    def _cell_state(self, slot: int, position: int) -> bytes:
        self._copy(slot, SCRATCH, position, position + 1)
        state = read_state(self._context, SCRATCH, partial=True)
        self._remove(SCRATCH, 0)
        if not state:
            raise RunError("llama.cpp could not read its own cache: try again.")
        return state

    def _drop(self, slot: int, positions: Sequence[int]) -> None:
        """Drops these positions of a slot from the sliding-window layers only.

        llama.cpp has no call for that. But loading a partial state takes a sequence off all sliding-window
        cells, before it adds the state's own. So each sequence is given a state of one cell, and is then put
        back on the cells that are to stay. No other cells are copied.
        """
        assert self._one_cell
        tree, (stray, state) = self._trees[slot], self._one_cell
        while tree.parked:
            self._give_back(tree.parked.popitem()[0])
        self._gone[slot][positions] = True
        stays = ~self._gone[slot][: tree.settled]
        stays[stray : stray + 1] = True  # Removing the loaded cell removes this position from all the layers.
        runs = np.flatnonzero(np.diff(stays, prepend=False, append=False)).reshape(-1, 2).tolist()
        for start, end in runs:
            self._copy(slot, SCRATCH, start, end)
        for sequence in {*tree.trunk, *tree.tips}:
            self._copy(sequence, self._tail, tree.settled, -1)
            if not write_state(self._context, sequence, state, partial=True):
                raise RunError("llama.cpp could not make room in its sliding window's cache: try again.")
            for start, end in [*runs, (tree.settled, -1)]:
                llama_cpp.llama_memory_seq_rm(self._memory, sequence, start, end)
            self._copy(SCRATCH, sequence, 0, -1)
            self._copy(self._tail, sequence, 0, -1)
            self._remove(self._tail, 0)
        self._remove(SCRATCH, 0)
