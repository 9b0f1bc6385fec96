"""Guesses from a trained head that writes one token at a time: MTP or EAGLE-3.

A head reads each token together with the hidden state of the token before. For the committed text that is the
main model's state. Below the root of a tree it is the head's own.
"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Protocol

import numpy as np

from draftline.decoding.job import Job
from draftline.decoding.kv_cache import KvCache
from draftline.decoding.model import AbortedError, DeviceStates, Logits, States
from draftline.decoding.slot import Reading
from draftline.drafting.drafters.draft_model import DraftModel, DraftSequence
from draftline.drafting.drafters.drafter import Ask, Node
from draftline.drafting.drafters.hidden_states import HiddenStates
from draftline.drafting.drafters.likely_tokens import LikelyTokens

_HARMLESS_MISSES = 32
"""How many hidden states may be missing. The two models' stored prompts can end up to one block apart."""


class Head(Protocol):
    """What a head's model has beyond `decoding.model.Model`. `backend/heads.py` has the real ones."""

    skipped: int
    """How many of the text's first tokens the head never reads."""

    def encode(self, states: States | DeviceStates) -> States | DeviceStates:
        """Converts the main model's hidden states to the form that the head takes."""
        ...

    def own_states(self, count: int) -> States:
        """Returns the head's own hidden states for the rows that its last pass scored."""
        ...


class HeadModel(DraftModel):
    can_start_late = False  # The main model's states are kept for a while only.

    def __init__(
        self,
        cache: KvCache,
        main_vocab_size: int,
        likely: LikelyTokens | None,
        head: Head,
        states: HiddenStates,
    ) -> None:
        super().__init__(cache, main_vocab_size, likely)
        self.head, self.states = head, states

    def leave(self, job: Job, *, store: bool) -> None:
        """Catches up with the main model before storing. It stores nothing if many states were missing."""
        if store:
            self._drafters[job].follow(job.history)
            with suppress(AbortedError):
                self.read_prompts({job: len(job.history)})
        super().leave(job, store=store and self.states.missed <= _HARMLESS_MISSES)

    def forget(self) -> None:
        super().forget()
        self.states.forget()

    def _new_drafter(self, job: Job) -> DraftSequence:
        return HeadDrafter(self, job)

    def _after_pass(self, scored: Mapping[DraftSequence, Logits]) -> None:
        own = self.head.own_states(sum(map(len, scored.values())))
        for drafter, rows in scored.items():
            assert isinstance(drafter, HeadDrafter)
            drafter.keep_states(own[: len(rows)])
            own = own[len(rows) :]


class HeadDrafter(DraftSequence):
    shift = 1
    """A token is read with the state of the token this far before it."""

    def __init__(self, source: HeadModel, job: Job) -> None:
        super().__init__(source, job)
        self._head, self._states, self._text = source.head, source.states, job.history
        self._own: dict[Node, States] = {}
        self._asked: Sequence[Node] = ()

    def follow(self, history: Sequence[int]) -> None:
        if self.slot:  # Drop even the accepted nodes, as they were read with the head's own states.
            self.slot.advance(self.history, len(self.slot.tokens))
        super().follow(history)
        self._own.clear()

    def prompt_reading(self, start: int, length: int) -> Reading:
        """Reads only as far as the main model's states exist, as its pass for this chunk is yet to come."""
        offset = self._head.skipped - self.shift
        known = self._states.known_until(self._owner, self._text, max(start + offset, 0), length)
        end = min(known - offset, len(self.history)) if known > max(start + offset, 0) else start
        return self._with_states(super().prompt_reading(start, end), start)

    def readable(self, nodes: Iterable[Node]) -> set[Node]:
        """A node needs its parent's hidden state, so the two cannot be read in the same pass."""
        return super().readable(node for node in nodes if not node.parent or node.parent in self._own)

    def reading(self, ask: Ask) -> Reading:
        reading, self._asked = super().reading(ask), ask.nodes
        if ask.nodes[0].parent:
            return reading._replace(
                states=np.array([self._own[node.parent] for node in ask.nodes if node.parent])
            )
        return self._with_states(reading, len(reading.slot.tokens))

    def keep_states(self, states: States) -> None:
        self._own.update(zip(self._asked, states[-len(self._asked) :], strict=True))

    def _with_states(self, reading: Reading, start: int) -> Reading:
        first = start + self._head.skipped - self.shift
        return reading._replace(
            states=self._head.encode(
                self._states.of(self._owner, self._text, first, first + len(reading.chain))
            )
        )

    def _new_tokens(self, history: Sequence[int]) -> list[int]:
        return self._known(history[len(self.history) + self._head.skipped :])
