"""Rolls back a recurrent or hybrid model, whose state has no cell per token that could just be removed.

Some architectures keep a snapshot of the state after each token of a short pass, and go back to one for free.
Otherwise the state is copied before tokens that may be rejected. A rollback restores the latest copy that is
early enough, and the caller reads the rest again. There are no trees, as each branch would need its own
state.

The context holds one text. Others can be parked in main memory, so that a side request costs no conversation.
"""

from collections.abc import Sequence, Set
from itertools import count, pairwise
from typing import NamedTuple

import llama_cpp

from draftline.backend.sequences import Place, read_state, write_state
from draftline.decoding.model import Read
from draftline.errors import RunError

_MOST_REREAD = 8
"""Once a round reads this many tokens again, they get their own pass and the state after it is copied."""
_PROMPT, _PROMPT_TAIL, _PROMPTS_KEPT = 32, 16, 2
"""A read of over `_PROMPT` unscored tokens is a prompt.

Its state is copied `_PROMPT_TAIL` tokens before the end, because a chat template may render that end
differently in the next turn.
"""
_MOST_TEXTS, _MOST_COPIES, _WORTH_PARKING = 8, 16, 128


class _Copy(NamedTuple):
    length: int
    state: bytes
    of_prompt: bool


class _Parked(NamedTuple):
    length: int
    state: bytes
    copies: list[_Copy]

    @property
    def size(self) -> int:
        return len(self.state) + sum(len(copy.state) for copy in self.copies)


class Checkpoints:
    """Stands in for `Sequences`, but only one slot can be in use at a time, so requests take turns.

    `spare_bytes` is the memory for parked texts, and for copies near the `message_ends`, which are tokens.
    """

    spare_leaves = 0

    def __init__(self, context: llama_cpp.llama_context_p, spare_bytes: int, message_ends: Set[int]) -> None:
        self._context, self._spare_bytes, self._message_ends = context, spare_bytes, message_ends
        self.most_slots = _MOST_TEXTS if spare_bytes else 1
        self._numbers, self._slot = count(), -1
        """`_slot` is the one whose text the context holds."""
        self._parked: dict[int, _Parked] = {}  # The oldest first.
        self._memory = llama_cpp.llama_get_memory(context)
        self._widest_undone = llama_cpp.llama_n_rs_seq(context) + 1
        """The widest pass that leaves snapshots."""
        self._has_snapshots = False
        self._copies: list[_Copy] = []
        self._length = 0
        self._calls = 0
        """Counts calls of `cut` since the last `keep`. A draft model's own guesses begin in the second."""
        self._next_copy: tuple[int, bool] | None = None
        """The length at which to copy the state next, and whether that copy is of a prompt."""

    def open_slot(self) -> int:
        return next(self._numbers) % 2**31

    def close_slot(self, slot: int) -> None:
        self.clear(slot)

    def usable(self, slot: int, length: int) -> int:
        parked = self._parked.get(slot, _Parked(0, b"", []))
        end, copies = (self._length, self._copies) if slot == self._slot else (parked.length, parked.copies)
        return max((one for one in (end, *(copy.length for copy in copies)) if one <= length), default=0)

    def share(self, source: int, target: int, length: int) -> None:
        """Nothing is shared here: the source is parked, and the target goes on from what it left."""
        self.clear(target)
        self._turn_to(source)
        self._park()
        self._slot = target
        if self.keep(target, length, ()) != length:
            raise RunError("llama.cpp could not restore a state that it had saved: try again.")

    def cut(self, read: Read) -> int:
        """Returns how many leading tokens of `read` need a pass of their own, and plans the next copy."""
        self._turn_to(read.slot)
        self._calls += 1
        width, outputs = len(read.tokens), read.outputs
        known = width - outputs
        if self._length and known > _PROMPT and not self._message_ends.isdisjoint(read.tokens):
            self._copy(of_prompt=True)  # Another conversation may have all but the next message in common.
        is_prompt = known > _PROMPT and not read.more
        first = known if known >= _MOST_REREAD and outputs > 1 else 0
        if is_prompt:
            first = width - max(outputs, _PROMPT_TAIL)
        elif 1 < outputs <= self._widest_undone:
            self._next_copy = None
            return known if width > self._widest_undone else 0
        may_be_undone = is_prompt or outputs > 1 or (self._calls == 2 and not read.more)
        self._next_copy = (read.start + first, is_prompt) if may_be_undone else None
        return first

    def make_room(self, width: int) -> None:
        self._has_snapshots = False

    def note_read(self, read: Read) -> None:
        self._has_snapshots = 1 < len(read.tokens) <= self._widest_undone

    def place(self, slot: int, start: int, parents: Sequence[int]) -> list[Place]:
        if start != self._length or list(parents) != list(range(start - 1, start + len(parents) - 1)):
            raise ValueError(f"only a chain can follow token {self._length}")
        if self._next_copy and self._next_copy[0] == start > 0:
            self._copy(of_prompt=self._next_copy[1])
        self._length += len(parents)
        return [Place(position, [0]) for position in range(start, self._length)]

    def keep(self, slot: int, length: int, path: Sequence[int]) -> int | None:
        """Returns how many tokens are left, at most `length`, or None if it cannot go back that far."""
        self._turn_to(slot)
        self._calls = 0
        if length == self._length:
            return length
        self._copies = [copy for copy in self._copies if copy.length <= length]
        had_snapshots, self._has_snapshots = self._has_snapshots, False  # Snapshots serve only once.
        if had_snapshots and self._remove_from(length):
            return length
        if not self._copies or length > self._length:  # Or its parked state has been given up.
            return None
        length, state, _ = self._copies[-1]
        # Restoring leaves a hybrid's attention layers as they were.
        restored = write_state(self._context, 0, state, partial=True) and self._remove_from(length)
        return length if restored else None

    def save(self, slot: int, start: int, end: int) -> bytes | None:
        """The state holds all the tokens so far, so `start` must be 0."""
        self._turn_to(slot)
        return read_state(self._context, 0) if (start, end) == (0, self._length) else None

    def restore(self, slot: int, end: int, state: bytes) -> bool:
        self.clear(slot)
        self._turn_to(slot)
        if not write_state(self._context, 0, state):
            self.clear(slot)
            return False
        self._length = end
        self._copy(of_prompt=True)
        return True

    def clear(self, slot: int) -> None:
        self._parked.pop(slot, None)
        if slot == self._slot:
            self._empty()

    def _turn_to(self, slot: int) -> None:
        if slot == self._slot:
            return
        parked = self._parked.pop(slot, None)
        self._park()
        if self._length:
            self._empty()
        self._slot = slot
        if parked and write_state(self._context, 0, parked.state):
            self._length, self._copies = parked.length, parked.copies
        elif parked:
            self._empty()

    def _park(self) -> None:
        if self._length < _WORTH_PARKING or not self._spare_bytes:
            return
        if llama_cpp.llama_state_seq_get_size(self._context, 0) < self._spare_bytes and (
            state := read_state(self._context, 0)
        ):
            self._parked[self._slot] = _Parked(self._length, state, [*self._copies])
        while sum(one.size for one in self._parked.values()) > self._spare_bytes:
            del self._parked[next(iter(self._parked))]

    def _empty(self) -> None:
        llama_cpp.llama_memory_clear(self._memory, True)
        self._copies, self._length, self._calls, self._has_snapshots = [], 0, 0, False

    def _remove_from(self, length: int) -> bool:
        if removed := bool(llama_cpp.llama_memory_seq_rm(self._memory, 0, length, -1)):
            self._length = length
        return removed

    def _copy(self, *, of_prompt: bool) -> None:
        if self._copies and self._copies[-1].length == self._length:
            return
        if state := read_state(self._context, 0, partial=True):
            prompts = [copy for copy in self._copies if copy.of_prompt]
            further = min(self._spare_bytes // 4 // len(state), _MOST_COPIES)
            while len(prompts) > _PROMPTS_KEPT + further:
                # The copy that is closest to the one before it saves the least reading.
                gaps = [b - a for a, b in pairwise([0, *(one.length for one in prompts[:-_PROMPTS_KEPT])])]
                del prompts[gaps.index(min(gaps))]
            self._copies = [*prompts, _Copy(self._length, state, of_prompt)]
