"""Shares a model's KV cache among requests: it hands out slots, and keeps finished ones for reuse."""

from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Protocol

from draftline.decoding.model import AbortedError, Model, Rows
from draftline.decoding.slot import Reading, Slot, cells_held, shared_length

_MOST_IDLE = 32
_WORTH_KEEPING = 32
"""A new request takes over an idle slot if that discards at most this many of the slot's tokens."""
_OPENING = 16
"""The most tokens with which a template opens an answer. The next turn's prompt may spell them otherwise."""


class Store(Protocol):
    """Storage that outlasts the cache. `engine/prompt_cache.py` implements it on disk."""

    def restore(self, cache: "KvCache", slot: Slot, tokens: Sequence[int]) -> None:
        """Lengthen the slot's text, a prefix of `tokens`, as far as what is stored allows."""

    def keep(self, slot: Slot) -> None:
        """Queues an idle slot to be stored.

        If its model can branch, the slot must not change while `awaits(slot)` is true.
        """

    def awaits(self, slot: Slot) -> bool: ...

    def give_up(self, slot: Slot) -> None: ...

    def finish(self, slot: Slot) -> None:
        """Copies as much of a queued slot as it can without waiting for the disk, and gives up the rest."""

    @property
    def has_work(self) -> bool:
        """Whether anything is queued. The two models share one queue, which `write_some` works through."""
        ...

    def write_some(self, *, is_idle: bool) -> None:
        """Does a little of the work. It pauses for the disk only if no request would wait (`is_idle`)."""


class KvCache:
    """Keeps a finished request's slot until its cells are needed, as a later prompt may share its prefix.

    Only slots of one owner share cells, as a prompt that is read quickly reveals that it was sent before.
    """

    def __init__(self, model: Model, store: Store | None = None) -> None:
        self.model, self.store = model, store
        self.before_pass: Callable[[], None] = lambda: None
        self.after_pass: Callable[[Sequence[Reading]], None] = lambda _: None
        """Called after each pass, before the slots' `tokens` include what the pass read."""
        self._busy: list[Slot] = []
        self._idle: list[Slot] = []  # The oldest first.

    @property
    def slots(self) -> list[Slot]:
        return [*self._busy, *self._idle]

    @property
    def room(self) -> int:
        """The cells that are free, or that only idle slots hold."""
        return self.model.cells - cells_held(self._busy)

    def acquire(self, tokens: Sequence[int], owner: str = "") -> Slot | None:
        """Returns a slot with the longest cached or stored prefix of `tokens`, or None if all are busy."""
        if len(self._busy) == self.model.most_busy:
            return None
        shared, best = _longest_prefix(self._idle, tokens, owner)
        # In a conversation's next turn, all that differs is an answer that the client has reworded.
        is_next_turn = (
            best and _WORTH_KEEPING < best.asked - _OPENING <= shared and len(tokens) > best.asked + _OPENING
        )
        is_spare = (
            best
            and (len(best.tokens) - shared <= _WORTH_KEEPING or is_next_turn)
            and not (self.store and self.store.awaits(best))
        )
        is_last_place = self._idle == [best] and len(self.slots) == self.model.most_slots
        if best and (is_spare or is_last_place):
            if self.store:
                self.store.finish(best)
            self._idle.remove(slot := best)
        else:
            if len(self._idle) > _MOST_IDLE or len(self.slots) == self.model.most_slots:
                self._drop(
                    min(self._idle, key=lambda one: (one is best, self._is_of_use(one)))
                )  # The oldest.
            slot = Slot(self.model, owner)
        self._busy.append(slot)
        slot.snapshot, slot.is_mid_prompt, slot.asked = None, False, len(tokens)
        self.reuse(slot, tokens)
        if self.store:
            self.store.restore(self, slot, tokens)
        return slot

    def first_difference(self, tokens: Sequence[int], owner: str) -> int | None:
        """Returns where `tokens` leave the closest cached text, or None if they contradict none."""
        shared, closest = _longest_prefix(self.slots, tokens, owner)
        return shared if closest and shared < min(len(closest.tokens), len(tokens)) else None

    def cells_to_resume(self, tokens: Sequence[int], owner: str) -> int:
        """A recurrent model brings an idle text back whole. Returns its length if it has most of `tokens`."""
        if self.model.can_branch:
            return 0
        shared, best = _longest_prefix(self._idle, tokens, owner)
        return len(best.tokens) if best and 2 * shared > len(tokens) else 0

    def reuse(self, slot: Slot, tokens: Sequence[int]) -> int:
        """Lets a slot share the longest prefix of `tokens` that its owner has. Returns its new length."""
        held = slot.rewind(tokens)
        own = [(shared_length(one.tokens, tokens), one) for one in self.slots if one.owner == slot.owner]
        usable = ((self.model.usable(one.number, shared), one) for shared, one in own if shared > held)
        length, source = max(usable, key=lambda one: (one[0], -len(one[1].tokens)), default=(0, slot))
        if length > held:
            slot.share_from(source, length)
        return len(slot.tokens)

    def release(self, slot: Slot, history: Sequence[int], *, store: bool = False) -> None:
        slot.rewind(history)
        self._busy.remove(slot)
        self._idle.append(slot)
        self.model.rest(slot.number)
        if store and self.store:
            self.store.keep(slot)
        slot.snapshot = None

    def make_room(self, cells: int) -> bool:
        """Drop idle slots, oldest first, until that many cells are free. Returns whether they are."""
        while self.model.can_branch and self.model.cells - cells_held(self.slots) < cells:
            if not self._idle:
                return False
            self._drop(self._idle[0])
        return True

    def forget(self) -> None:
        """Drop every idle slot."""
        while self._idle:
            self._drop(self._idle[0])

    def run(self, readings: Sequence[Reading]) -> list[Rows]:
        """Runs a pass that fits in `room`. Returns each reading's logits, valid until the next pass."""
        self.make_room(sum(reading.width for reading in readings))
        if self.store and not self.model.can_branch:
            for reading in readings:
                self._take_snapshot(reading)
        reads = [reading.slot.as_read(reading) for reading in readings]
        self.before_pass()
        try:
            logits = self.model.extend(reads)
        except AbortedError:
            for slot, *_ in readings:
                slot.rewind(slot.tokens)
            raise
        except BaseException:
            if self.store:
                for slot in self._idle:
                    self.store.give_up(slot)
            self.forget()
            for slot in self._busy:
                slot.rewind(())
            raise
        self.after_pass(readings)
        for reading in readings:
            reading.slot.note_read(reading)
        return [logits[a:b] for a, b in pairwise(accumulate((read.outputs for read in reads), initial=0))]

    def _is_of_use(self, slot: Slot) -> bool:
        """A recurrent model does not keep every idle slot's state."""
        return self.model.can_branch or self.model.usable(slot.number, len(slot.tokens)) > 0

    def _take_snapshot(self, reading: Reading) -> None:
        """Saves a recurrent state before a prompt's last chunk (the question), as it cannot be rewound."""
        slot, length = reading.slot, len(reading.slot.tokens)
        if slot.is_mid_prompt and not reading.more and (state := self.model.save(slot.number, 0, length)):
            slot.snapshot = length, state

    def _drop(self, slot: Slot) -> None:
        if self.store:
            self.store.finish(slot)
        self._idle.remove(slot)
        self.model.close_slot(slot.number)


def _longest_prefix(slots: Sequence[Slot], tokens: Sequence[int], owner: str) -> tuple[int, Slot | None]:
    """Returns the longest prefix's length, and the owner's slot that has it. The shortest slot wins a tie."""
    found = ((shared_length(slot.tokens, tokens), slot) for slot in slots if slot.owner == owner)
    return max(found, key=lambda one: (one[0], -len(one[1].tokens)), default=(0, None))
