"""Keeps the slots of a recurrent or hybrid model: a few in the context, and others parked in memory.

Each slot in the context has a sequence, with a state of its own. llama.cpp runs sequences together only if
they read equally many tokens, so shorter drafts are padded. The padding is rolled back with rejected tokens.
"""

from collections.abc import Sequence, Set
from itertools import count

import llama_cpp

from draftline.backend.checkpoints import Checkpoints
from draftline.backend.layout import USUAL_COPIES
from draftline.backend.sequences import Place, read_state, write_state
from draftline.decoding.model import Read
from draftline.errors import RunError

_MOST_PARKED, _WORTH_PARKING = 7, 128
_FEWEST_SHARES = 4
"""One text's copies take no more than one of this many shares of the spare memory."""


class RecurrentSequences:
    """Stands in for `Sequences`.

    `spare_bytes` is the memory for parked texts, and for copies near the `message_ends`, which are tokens.
    """

    spare_leaves = 0

    def __init__(self, context: llama_cpp.llama_context_p, spare_bytes: int, message_ends: Set[int]) -> None:
        self._context, self._spare_bytes, self._message_ends = context, spare_bytes, message_ends
        self._memory, self._cells = llama_cpp.llama_get_memory(context), llama_cpp.llama_n_ctx(context)
        self.most_busy: int = llama_cpp.llama_n_seq_max(context)
        self.most_slots = self.most_busy + (_MOST_PARKED if spare_bytes else 0)
        # Without attention, llama.cpp may split a pass of several sequences, and that spoils their snapshots.
        may_split = self.most_busy > 1 and llama_cpp.llama_model_is_recurrent(
            llama_cpp.llama_get_model(context)
        )
        self.longest_shared_draft: int = 0 if may_split else llama_cpp.llama_n_rs_seq(context)
        self._numbers = count()
        self._in_pass: list[int] = []
        self._texts: dict[int, Checkpoints] = {}
        self._idle: dict[int, bytes | None] = {}
        """Each idle slot's parked state, or None while it is in the context. The oldest comes first."""

    def open_slot(self) -> int:
        slot = next(self._numbers) % 2**31
        self._texts[slot] = Checkpoints(self._context, self.longest_shared_draft + 1, self._message_ends)
        return slot

    def close_slot(self, slot: int) -> None:
        self.clear(slot)
        del self._texts[slot]

    def rest(self, slot: int) -> None:
        if self._texts[slot].sequence >= 0:
            self._idle[slot] = None
        while len(self._idle) > 1 and self._idle_bytes() > self._spare_bytes:
            self.clear(next(iter(self._idle)))

    def usable(self, slot: int, length: int) -> int:
        text = self._texts[slot]
        if self._idle.get(slot) and text.length + sum(one.length for one in self._busy()) > self._cells:
            return 0  # A parked text can only be brought back whole.
        return text.usable(length)

    def share(self, source: int, target: int, length: int) -> None:
        self.clear(target)
        origin, text = self._texts[source], self._texts[target]
        if origin.sequence >= 0 and length == origin.length:
            origin.copy(of_prompt=False)
        end, copies, parked = origin.length, [*origin.copies], self._idle.get(source)
        if parked:
            self._bring_in(text, end, parked)
        elif source in self._idle and not self._free():  # The target takes over the source's place.
            text.sequence, text.length = self._park(source), end
        else:
            if not self._free():
                self._make_way(0, sequences=1)
            text.sequence, text.length = min(self._free()), end
            llama_cpp.llama_memory_seq_cp(self._memory, origin.sequence, text.sequence, 0, length)
        text.copies = copies if text.length else []
        # The two may share one state now, and restoring a copy gives the target its own.
        if (text.keep(length) if parked else text.restore_copy(length)) != length:
            raise RunError("llama.cpp could not restore a state that it had saved: try again.")

    def cut(self, read: Read) -> int:
        text = self._wake(read.slot)
        text.spare_bytes = self._spare_bytes // max(len(self._busy()), _FEWEST_SHARES)
        return text.cut(read)

    def batches(self, reads: Sequence[Read]) -> list[list[Read]]:
        """Groups the reads by their length. The short ones go last, as the next batch spoils snapshots."""
        short: list[Read] = []
        by_length: dict[int, list[Read]] = {}
        for read in sorted(reads, key=lambda read: self._texts[read.slot].sequence):
            is_short = read.outputs and not read.more and len(read.tokens) <= self.longest_shared_draft + 1
            (short if is_short else by_length.setdefault(len(read.tokens), [])).append(read)
        widest = max((len(read.tokens) for read in short), default=0)
        return [*filter(None, [*by_length.values(), [read.padded(widest) for read in short]])]

    def make_room(self, width: int) -> None:
        for text in self._texts.values():
            text.has_snapshots = False
        self._in_pass = []
        self._make_way(width, sequences=0)

    def note_read(self, read: Read) -> None:
        self._texts[read.slot].has_snapshots = 1 < len(read.tokens) <= self.longest_shared_draft + 1

    def note_abort(self) -> None:
        """A pass of several sequences also moves the states of others, so then none can be trusted."""
        if len(self._in_pass) == 1:
            return  # Its length is ahead of the caller's, so `keep` will restore a copy.
        for slot, text in self._texts.items():
            if text.sequence >= 0 and not text.restore_copy(text.length):
                self.clear(slot)
        # A place that a state was to leave counts as zeroed, until a sequence has had it and been removed.
        free = self._free()
        copies = [text.copies[-1] for text in self._texts.values() if text.sequence >= 0]
        if not copies:
            llama_cpp.llama_memory_clear(self._memory, False)
        for sequence in free if copies else ():
            write_state(self._context, sequence, copies[0].state, partial=True)
        for sequence in free:
            llama_cpp.llama_memory_seq_rm(self._memory, sequence, -1, -1)

    def place(self, slot: int, start: int, parents: Sequence[int]) -> list[Place]:
        self._in_pass.append(slot)
        return self._texts[slot].place(start, parents)

    def keep(self, slot: int, length: int, path: Sequence[int]) -> int | None:
        return self._wake(slot).keep(length)

    def save(self, slot: int, start: int, end: int) -> bytes | None:
        """The state holds all the tokens so far, so `start` must be 0."""
        text = self._wake(slot)
        return read_state(self._context, text.sequence) if (start, end) == (0, text.length) else None

    def restore(self, slot: int, end: int, state: bytes) -> bool:
        self.clear(slot)
        self._bring_in(text := self._texts[slot], end, state)
        if text.length:
            text.copy(of_prompt=True)
        return bool(text.length)

    def clear(self, slot: int) -> None:
        text = self._texts[slot]
        self._idle.pop(slot, None)
        sequence, text.sequence = text.sequence, -1
        if sequence >= 0:
            llama_cpp.llama_memory_seq_rm(self._memory, sequence, -1, -1)
        text.forget()

    def _busy(self) -> list[Checkpoints]:
        return [text for slot, text in self._texts.items() if slot not in self._idle and text.sequence >= 0]

    def _free(self) -> set[int]:
        return {*range(self.most_busy)} - {text.sequence for text in self._texts.values()}

    def _idle_bytes(self) -> int:
        """The usual copies of a text in the context are part of the cache's size, and not of this."""
        copies = {
            id(copy.state): len(copy.state)
            for slot, state in self._idle.items()
            for copy in self._texts[slot].copies[: None if state else -USUAL_COPIES]
        }
        return sum(len(state or b"") for state in self._idle.values()) + sum(copies.values())

    def _wake(self, slot: int) -> Checkpoints:
        text, parked = self._texts[slot], self._idle.pop(slot, None)
        if text.sequence < 0:
            self._bring_in(text, text.length, parked)
        return text

    def _bring_in(self, text: Checkpoints, length: int, state: bytes | None) -> None:
        """Gives a text a sequence, with `state` in it if that fits, and otherwise empty."""
        self._make_way(length, sequences=1)
        text.sequence, text.length = min(self._free()), length
        if not (state and write_state(self._context, text.sequence, state)):
            llama_cpp.llama_memory_seq_rm(self._memory, text.sequence, -1, -1)
            text.forget()

    def _make_way(self, cells: int, sequences: int) -> None:
        """Parks idle texts until that many cells and sequences are free. Shared cells count for each text."""
        for slot in [*self._idle]:
            held = sum(text.length for text in self._texts.values() if text.sequence >= 0)
            if held + cells <= self._cells and len(self._free()) >= sequences:
                return
            if self._texts[slot].sequence >= 0:
                llama_cpp.llama_memory_seq_rm(self._memory, self._park(slot), -1, -1)

    def _park(self, slot: int) -> int:
        """Saves an idle text if it is worth its memory. Returns its sequence, which still holds it."""
        text = self._texts[slot]
        sequence, text.sequence = text.sequence, -1
        size = llama_cpp.llama_state_seq_get_size(self._context, sequence)
        if text.length < _WORTH_PARKING or size >= self._spare_bytes:
            self.clear(slot)
            return sequence
        self._idle[slot] = read_state(self._context, sequence)
        if not self._idle[slot]:
            self.clear(slot)
        while self._idle_bytes() > self._spare_bytes and any(self._idle.values()):
            self.clear(next(one for one, state in self._idle.items() if state))
        return sequence
