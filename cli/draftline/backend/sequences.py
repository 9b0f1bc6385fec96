"""Keeps a tree of tokens in llama.cpp's cache, where a token sees the earlier ones that share its sequence.

Tokens lie in the cache in the order that they were read. The trunk is sequence 0, and each further leaf has
a sequence of its own, which every token above it carries too. Once the branches are dropped, cells are again
in the order of their positions, which attention needs to give the same bits as plain decoding.
"""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple

import llama_cpp

SEQUENCES = 256
"""As many as llama.cpp allows: one for each leaf of the widest tree, and a spare."""
_SPARE = SEQUENCES - 1


class Place(NamedTuple):
    position: int
    sequences: list[int]
    """Its own first: llama.cpp makes the mask from that one."""


class Sequences:
    def __init__(self, context: llama_cpp.llama_context_p, *, can_move: bool) -> None:
        self._context = context
        self._memory = llama_cpp.llama_get_memory(context)
        self._can_move = can_move
        self._settled = 0
        self._places: list[Place] = []  # Of the cells after the settled ones.
        self._tips = [-1]  # The last cell of each sequence in use.
        # Tagging a long prefix is slow, so a sequence that is not in use keeps this much of it.
        self._prefixes: dict[int, int] = {}

    def cut(self, start: int, count: int, outputs: int) -> int:
        """Any tokens can share a pass."""
        return 0

    def place(self, start: int, parents: Sequence[int]) -> list[Place]:
        """Make ready for one pass, whose tokens will fill the cells from `start` on."""
        if start != self._settled + len(self._places):
            raise ValueError(f"cell {start} is not the end of the cache")
        for cell, parent in enumerate(parents, start):
            if not self._settled - 1 <= parent < cell:
                raise ValueError(f"cell {cell} cannot hang from cell {parent}")
            position, (sequence, *_) = self._place_of(parent)
            if self._tips[sequence] != parent:
                sequence = self._fork(parent, start, parents)
            self._tips[sequence] = cell
            self._places.append(Place(position + 1, [sequence]))
        return self._places[start - self._settled :]

    def keep(self, length: int, path: Sequence[int]) -> int | None:
        """Keep the first `length` cells, then those of `path`. Returns how many, or None if it cannot."""
        saved = self._save(length, path) if path and self._can_move else None
        for sequence in range(1, len(self._tips)):
            self._remove(sequence, self._settled)
            self._prefixes[sequence] = self._settled
        for sequence, prefix in self._prefixes.items():
            if prefix > length:
                self._remove(sequence, length)
                self._prefixes[sequence] = length
        if not self._remove(0, length):
            return None
        if saved and self._restore(saved):
            length += len(path)
        self._settle(length)
        return length

    def drop_branches(self) -> None:
        """After a pass that was cut short at any point, so that `keep` can be trusted again."""
        llama_cpp.llama_memory_seq_keep(self._memory, 0)
        self._prefixes.clear()
        del self._tips[1:]

    def clear(self) -> None:
        llama_cpp.llama_memory_clear(self._memory, False)
        self._prefixes.clear()
        self._settle(0)

    def _settle(self, length: int) -> None:
        self._settled, self._places, self._tips = length, [], [length - 1]

    def _place_of(self, cell: int) -> Place:
        return self._places[cell - self._settled] if cell >= self._settled else Place(cell, [0])

    def _fork(self, parent: int, start: int, parents: Sequence[int]) -> int:
        """A new sequence, that runs through `parent`."""
        sequence = len(self._tips)
        if sequence == _SPARE:
            raise ValueError("a tree has too many leaves")
        self._tips.append(parent)
        while parent >= start:
            self._place_of(parent).sequences.append(sequence)
            parent = parents[parent - start]
        position, (source, *_) = self._place_of(parent)
        prefix = self._prefixes.get(sequence, 0)
        llama_cpp.llama_memory_seq_cp(self._memory, source, sequence, prefix, position + 1)
        return sequence

    def _remove(self, sequence: int, position: int) -> bool:
        return bool(llama_cpp.llama_memory_seq_rm(self._memory, sequence, position, -1))

    # llama.cpp cannot move a cell, but it restores a saved sequence into the first free ones.
    def _save(self, length: int, path: Sequence[int]) -> ctypes.Array[ctypes.c_uint8] | None:
        source = self._place_of(path[-1]).sequences[0]
        llama_cpp.llama_memory_seq_cp(self._memory, source, _SPARE, length, length + len(path))
        state = (ctypes.c_uint8 * llama_cpp.llama_state_seq_get_size(self._context, _SPARE))()
        written = llama_cpp.llama_state_seq_get_data(self._context, state, len(state), _SPARE)
        self._remove(_SPARE, 0)
        return state if written else None

    def _restore(self, state: ctypes.Array[ctypes.c_uint8]) -> bool:
        read = llama_cpp.llama_state_seq_set_data(self._context, state, len(state), _SPARE)
        if read:
            llama_cpp.llama_memory_seq_cp(self._memory, _SPARE, 0, -1, -1)
        self._remove(_SPARE, 0)
        return bool(read)
