"""`auto` for the rejection rule, which needs a chain of sampled tokens. The planner chooses its length."""

from collections.abc import Sequence

from draftline.speculation.draft import Draft, Strategy
from draftline.speculation.drafters.drafter import Node
from draftline.speculation.model import Logits
from draftline.speculation.planning.planner import Limits
from draftline.speculation.planning.reader import Reader
from draftline.speculation.strategies.fixed import Fixed


class AutoChain(Strategy):
    """It learns only from committed tokens. Those after a rejected one were drawn with noise that will be
    used again, so letting them sway a later length would bend the distribution.
    """

    def __init__(self, chain: Fixed, reader: Reader) -> None:
        self._chain, self._reader, self._planner = chain, reader, reader.planner
        self._proposed: tuple[int, Draft] | None = None

    def read(self, prompt: Sequence[int]) -> None:
        self._reader.read_prompt(prompt)

    def propose(self, history: Sequence[int], depth: int) -> Draft:
        chain, planner, clock = self._chain, self._planner, self._reader.clock
        if self._proposed:
            start, draft = self._proposed
            tested = zip(draft.proposals.values(), history[start:], strict=False)
            planner.record_ranks([0 if proposal.token == token else None for proposal, token in tested])
        chain.model.follow(history)
        length, rate = planner.best_chain(Limits(chain.longest, chain.shortest))
        draft = Draft()
        if not length and chain.model.room > 0:
            self._reader.probe(history, Node(history, len(history)))
        elif length and not planner.should_time_plain(rate * planner.main.of(1) - 1, rate):
            missed, began = chain.model.settle(), clock()
            draft = chain.propose(history, min(depth, length))
            if draft.proposals and missed <= 2:
                planner.draft.record(1, (clock() - began) / len(draft.proposals))
        self._proposed = len(history), draft
        return draft

    def observe(self, rows: Logits, width: int, seconds: float) -> None:
        if self._proposed:
            self._planner.record_pass(width, seconds)
        else:
            self._planner.main.record_prompt(width, seconds)

    def finish(self, history: Sequence[int]) -> None:
        self._chain.finish(history)
