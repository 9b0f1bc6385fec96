"""Rolls back one text of a recurrent or hybrid model, whose state has no cell per token to remove.

Some architectures keep a snapshot of the state after each token of a short pass, and go back to one for free.
Otherwise the state is copied before tokens that may be rejected. A rollback restores the latest copy that is
early enough, and the caller reads the rest again. There are no trees, as each branch would need its own
state.
"""

from collections.abc import Sequence, Set
from itertools import pairwise
from typing import NamedTuple

import llama_cpp

from draftline.backend.layout import USUAL_COPIES
from draftline.backend.sequences import Place, read_state, write_state
from draftline.decoding.model import Read

_MOST_REREAD = 8
"""Once a round reads this many tokens again, they get their own pass and the state after it is copied."""
_PROMPT, _PROMPT_TAIL, _PROMPTS_KEPT = 32, 16, USUAL_COPIES - 1
"""A read of over `_PROMPT` unscored tokens is a prompt.

Its state is copied `_PROMPT_TAIL` tokens before the end, because a chat template may render that end
differently in the next turn.
"""
_MOST_COPIES = 16


class _Copy(NamedTuple):
    length: int
    state: bytes
    of_prompt: bool


class Checkpoints:
    """`widest_undone` is the widest read that leaves snapshots. `message_ends` are tokens."""

    def __init__(
        self, context: llama_cpp.llama_context_p, widest_undone: int, message_ends: Set[int]
    ) -> None:
        self._context, self._widest_undone, self._message_ends = context, widest_undone, message_ends
        self.sequence = -1
        """The sequence that holds it in the context, or -1."""
        self.spare_bytes = 0
        """The memory for copies at the ends of messages."""
        self.length = 0
        self.copies: list[_Copy] = []
        self.has_snapshots = False
        self._calls = 0
        """Counts calls of `cut` since the last `keep`. A draft model's own guesses begin in the second."""
        self._next_copy: tuple[int, bool] | None = None
        """The length at which to copy the state next, and whether that copy is of a prompt."""

    def usable(self, length: int) -> int:
        ends = (self.length, *(copy.length for copy in self.copies))
        return max((end for end in ends if end <= length), default=0)

    def cut(self, read: Read) -> int:
        """Returns how many leading tokens of `read` need a pass of their own, and plans the next copy."""
        self._calls += 1
        width, outputs = len(read.tokens), read.outputs
        known = width - outputs
        if self.length and known > _PROMPT and not self._message_ends.isdisjoint(read.tokens):
            self.copy(of_prompt=True)  # Another conversation may have all but the next message in common.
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

    def place(self, start: int, parents: Sequence[int]) -> list[Place]:
        if start != self.length or list(parents) != list(range(start - 1, start + len(parents) - 1)):
            raise ValueError(f"only a chain can follow token {self.length}")
        if self._next_copy and self._next_copy[0] == start > 0:
            self.copy(of_prompt=self._next_copy[1])
        self.length += len(parents)
        return [Place(position, [self.sequence]) for position in range(start, self.length)]

    def keep(self, length: int) -> int | None:
        """Returns how many tokens are left, at most `length`, or None if it cannot go back that far."""
        self._calls = 0
        if length >= self.length:
            return self.length
        had_snapshots, self.has_snapshots = self.has_snapshots, False  # Snapshots serve only once.
        if had_snapshots and self._remove_from(length):
            self.copies = [copy for copy in self.copies if copy.length <= length]
            return length
        return self.restore_copy(length)

    def restore_copy(self, length: int) -> int | None:
        """Goes back to the latest copy of at most `length` tokens. Returns its length, or None."""
        self.copies = [copy for copy in self.copies if copy.length <= length]
        if not self.copies:
            return None
        length, state, _ = self.copies[-1]
        # Restoring leaves a hybrid's attention layers as they were.
        restored = write_state(self._context, self.sequence, state, partial=True)
        return length if restored and self._remove_from(length) else None

    def forget(self) -> None:
        self.copies, self.length, self._calls, self.has_snapshots = [], 0, 0, False

    def copy(self, *, of_prompt: bool) -> None:
        if self.copies and self.copies[-1].length == self.length:
            if of_prompt:
                self.copies[-1] = self.copies[-1]._replace(of_prompt=True)
            return
        if state := read_state(self._context, self.sequence, partial=True):
            prompts = [copy for copy in self.copies if copy.of_prompt]
            while len(prompts) > _PROMPTS_KEPT + min(self.spare_bytes // len(state), _MOST_COPIES):
                # The copy that is closest to the one before it saves the least reading.
                gaps = [b - a for a, b in pairwise([0, *(one.length for one in prompts[:-_PROMPTS_KEPT])])]
                del prompts[gaps.index(min(gaps))]
            self.copies = [*prompts, _Copy(self.length, state, of_prompt)]

    def _remove_from(self, length: int) -> bool:
        memory = llama_cpp.llama_get_memory(self._context)
        if removed := bool(llama_cpp.llama_memory_seq_rm(memory, self.sequence, length, -1)):
            self.length = length
        return removed
