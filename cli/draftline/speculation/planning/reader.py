"""Runs the draft model for the planner: every pass is timed, and every guess is held to account."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from draftline.speculation.drafters.drafter import Drafter, Node
from draftline.speculation.drafters.model import DraftModel
from draftline.speculation.planning.planner import Planner
from draftline.speculation.sampling import PENALTY_WINDOW

_PROBED = 12
"""How many of the latest tokens a paused draft model is tested on."""


@dataclass
class Reader:
    model: DraftModel
    planner: Planner
    clock: Callable[[], float]
    listeners: Sequence[Drafter] = ()
    _prompt_length: int = 0

    def read_prompt(self, prompt: Sequence[int]) -> None:
        self._prompt_length = len(prompt)
        began = self.clock()
        if self.model.read_prompt(prompt):
            self.planner.draft.record_prompt(self.model.width, self.clock() - began)

    def read(self, nodes: Sequence[Node], earlier: Sequence[Node] = ()) -> float:
        """One pass, as in `DraftModel.score`. Returns its seconds, short of any stall."""
        began = self.clock()
        for node, logits in zip([*earlier, *nodes], self.model.score(nodes, len(earlier)), strict=True):
            scored = self.model.digest(node, logits)
            for drafter in self.listeners:
                drafter.learn(node, scored, by_main=False)
        self.planner.draft.record(self.model.width, self.clock() - began)
        return self.planner.draft.of(self.model.width)

    def probe(self, history: Sequence[int], root: Node) -> list[tuple[Node, int]] | None:
        """While it is paused: if it is time, test it on the main model's latest picks, and return those."""
        missed = self.model.settle()
        if not self.planner.should_probe(missed):
            return None
        start = max(len(history) - min(missed - 1, _PROBED), self._prompt_length)
        picks = [
            (Node(history[max(at - PENALTY_WINDOW, 0) : at], at), history[at])
            for at in range(start, len(history))
        ]
        self.read([root], [node for node, _ in picks])
        self.planner.record_probe()
        self.judge(picks)
        return picks

    def judge(self, picks: Iterable[tuple[Node, int]]) -> None:
        """From the main model's picks at some nodes."""
        ranks = []
        for node, pick in picks:
            if self.model.has_read(node):
                ranks.append(
                    next((at for at, guess in enumerate(self.model.guess(node)) if guess[0] == pick), None)
                )
        self.planner.record_ranks(ranks)
