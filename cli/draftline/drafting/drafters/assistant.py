"""Guesses from one of Gemma 4's assistants: a head that attends to the main model's cache.

It reads a token together with the hidden state of the token before, as other heads do. But it never reads a
prompt, and all the nodes of a tree see the same cells, from the same position.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Protocol

import numpy as np

from draftline.decoding.job import Job
from draftline.decoding.kv_cache import KvCache
from draftline.decoding.model import MAX_WIDTH, Logits, Read, States
from draftline.drafting.drafters.draft_model import DraftModel, DraftSequence
from draftline.drafting.drafters.drafter import Ask, Node
from draftline.drafting.drafters.hidden_states import HiddenStates
from draftline.drafting.drafters.likely_tokens import LikelyTokens


class Assistant(Protocol):
    def score(self, reads: Sequence[Read]) -> Logits:
        """Scores every token as if it came next after the first `start` cells of the main model's `slot`."""
        ...

    def own_states(self, count: int) -> States: ...


class AssistantModel(DraftModel):
    most_probed = 4

    def __init__(
        self, cache: KvCache, likely: LikelyTokens, assistant: Assistant, main: KvCache, states: HiddenStates
    ) -> None:
        super().__init__(cache, main.model.vocab_size, likely)
        self._assistant, self._main, self.states = assistant, main, states

    def read_prompts(self, lengths: Mapping[Job, int]) -> bool:
        return False

    def forget(self) -> None:
        super().forget()
        self.states.forget()

    def score(self, asks: Sequence[Ask]) -> dict[Job, Logits]:
        reads: list[Read] = []
        taken: list[tuple[Ask, AssistantDrafter]] = []
        self.width = 0
        for ask in asks:
            drafter, width = self._drafters[ask.job], self.width + ask.earlier + len(ask.nodes)
            assert isinstance(drafter, AssistantDrafter)
            slot = self._main_slot(ask.job)
            has_room = (
                width <= min(MAX_WIDTH, self._main.room) and ask.earlier <= self._main.model.spare_leaves
            )
            drafter.is_shut_out = slot is None or not has_room
            if slot is not None and has_room:
                reads += drafter.reads(ask, slot, self.states)
                taken.append((ask, drafter))
                self.width = width
        if not reads:
            return {}
        self._main.make_room(self.width)
        self._limit_outputs(ask.job for ask, _ in taken)
        logits, own = self._assistant.score(reads), self._assistant.own_states(self.width)
        scored, start = {}, 0
        for ask, drafter in taken:
            end = start + ask.earlier + len(ask.nodes)
            drafter.own.update(zip(ask.nodes, own[start + ask.earlier : end], strict=True))
            scored[ask.job], start = drafter.for_main(logits[start:end]), end
        return scored

    def _main_slot(self, job: Job) -> int | None:
        """Returns a slot of the main model that holds all of the job's text but the last token."""
        length = len(job.history) - 1
        alike = (one for one in self._main.slots if one.owner == job.owner and len(one.tokens) == length)
        return next((one.number for one in alike if one.tokens == job.history[:length]), None)

    def _new_drafter(self, job: Job) -> DraftSequence:
        return AssistantDrafter(self, job)


class AssistantDrafter(DraftSequence):
    def __init__(self, source: AssistantModel, job: Job) -> None:
        super().__init__(source, job)
        self.own: dict[Node, States] = {}
        """The assistant's hidden state at each node that it has read."""

    @property
    def room(self) -> int:
        return 0 if self.is_shut_out else MAX_WIDTH - len(self.own)

    def follow(self, history: Sequence[int]) -> None:
        super().follow(history)
        self.own.clear()

    def settle(self) -> int:
        return 1

    def read_at_most(self, tokens: int) -> int:
        """It needs only the last token, but can be tested on a few before that."""
        return max(min(tokens, self._source.most_probed + 1), 2)

    def readable(self, nodes: Iterable[Node]) -> set[Node]:
        """A node needs its parent's hidden state, so the two cannot be read in the same pass."""
        return super().readable(node for node in nodes if not node.parent or node.parent in self.own)

    def reads(self, ask: Ask, slot: int, of_main: HiddenStates) -> list[Read]:
        history, last = ask.job.history, len(ask.job.history) - 1
        if ask.nodes[0].parent:
            tokens = self._known([node.recent[-1] for node in ask.nodes])
            states = np.array([self.own[node.parent] for node in ask.nodes if node.parent])
            return [Read(slot, tokens, last, len(tokens), (), states=states)]
        first = last - ask.earlier
        states = of_main.of(self._owner, history, first - 1, last)
        return [
            Read(slot, [token], first + row, 1, (), states=states[row : row + 1])
            for row, token in enumerate(self._known(history[first:]))
        ]
