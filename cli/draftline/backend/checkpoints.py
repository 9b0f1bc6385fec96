"""Rolls back a recurrent or hybrid model, whose state has no cell per token that could just be removed.

Some architectures keep a snapshot of the state after each token of a short pass, and go back to one for free.
Otherwise the state is copied before tokens that may be rejected. A rollback restores the latest copy that is
early enough, and the caller reads the rest again. There are no trees, as each branch would need its own
state.
"""

from collections.abc import Sequence
from typing import NamedTuple

import llama_cpp

from draftline.backend.sequences import Place, read_state, write_state
from draftline.decoding.model import Read

_MOST_REREAD = 8
"""Once a round reads this many tokens again, they get their own pass and the state after it is copied."""
_PROMPT, _PROMPT_TAIL, _PROMPTS_KEPT = 32, 16, 2
"""A read of over `_PROMPT` unscored tokens is a prompt.

Its state is copied `_PROMPT_TAIL` tokens before the end, because a chat template may render that end
differently in the next turn.
"""


class _Copy(NamedTuple):
    length: int
    state: bytes
    of_prompt: bool


class Checkpoints:
    """Stands in for `Sequences`, but has a single slot, so requests take turns."""

    most_slots, spare_leaves = 1, 0

    def __init__(self, context: llama_cpp.llama_context_p) -> None:
        self._context = context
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
        return 0

    def close_slot(self, slot: int) -> None:
        self.clear(slot)

    def usable(self, slot: int, length: int) -> int:
        return 0

    def share(self, source: int, target: int, length: int) -> None:
        raise ValueError("a recurrent model has only one slot")

    def cut(self, read: Read) -> int:
        """Returns how many leading tokens of `read` need a pass of their own, and plans the next copy."""
        self._calls += 1
        count, outputs = len(read.tokens), read.outputs
        known = count - outputs
        is_prompt = known > _PROMPT and not read.more
        first = known if known >= _MOST_REREAD and outputs > 1 else 0
        if is_prompt:
            first = count - max(outputs, _PROMPT_TAIL)
        elif 1 < outputs <= self._widest_undone:
            self._next_copy = None
            return known if count > self._widest_undone else 0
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
        self._calls = 0
        if length == self._length:
            return length
        self._copies = [copy for copy in self._copies if copy.length <= length]
        had_snapshots, self._has_snapshots = self._has_snapshots, False  # Snapshots serve only once.
        if had_snapshots and self._remove_from(length):
            return length
        if not self._copies:
            return None
        length, state, _ = self._copies[-1]
        # Restoring leaves a hybrid's attention layers as they were.
        restored = write_state(self._context, 0, state, partial=True) and self._remove_from(length)
        return length if restored else None

    def save(self, slot: int, start: int, end: int) -> bytes | None:
        """The state holds all the tokens so far, so `start` must be 0."""
        return read_state(self._context, 0) if (start, end) == (0, self._length) else None

    def restore(self, slot: int, end: int, state: bytes) -> bool:
        self.clear(slot)
        if not write_state(self._context, 0, state):
            self.clear(slot)
            return False
        self._length = end
        self._copy(of_prompt=True)
        return True

    def clear(self, slot: int) -> None:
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
            self._copies = [*prompts[-_PROMPTS_KEPT:], _Copy(self._length, state, of_prompt)]
