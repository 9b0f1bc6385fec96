"""The one decoding loop: propose, score, accept, commit."""

from collections import Counter
from collections.abc import Callable, Container, Generator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from draftline.speculation.acceptance import Row, Rule
from draftline.speculation.draft import Draft, Strategy
from draftline.speculation.model import CachedModel
from draftline.speculation.sampling import Sampler


class Token(NamedTuple):
    id: int
    source: str | None
    """The drafter that foresaw it, if one did."""


@dataclass
class Pass:
    """One pass of the main model."""

    width: int
    seconds: float
    depth: int
    accepted: int = 0


@dataclass
class Tally:
    cached: int = 0
    passes: list[Pass] = field(default_factory=list)
    """The first is the prompt's."""
    drafted: Counter[str] = field(default_factory=Counter)
    accepted: Counter[str] = field(default_factory=Counter)


@dataclass(frozen=True)
class Loop:
    main: CachedModel
    strategy: Strategy
    sampler: Sampler
    accept: Rule
    end_tokens: Container[int]
    clock: Callable[[], float]

    def run(self, prompt: Sequence[int], limit: int, tally: Tally) -> Generator[Token, None, None]:
        """Yield up to `limit` tokens, which must fit in the context. An end token is the last.

        However it ends, the caches are left holding nothing but tokens that were yielded.
        """
        history = list(prompt)
        end = len(history) + limit
        try:
            tally.cached = self.main.rewind(history[:-1])
            self.strategy.read(history)
            draft = Draft()
            while True:
                began = self.clock()
                rows = self.main.score(history, 1, draft.tokens, draft.parents)
                tally.passes.append(this := Pass(self.main.width, self.clock() - began, draft.depth))
                self.strategy.observe(rows, this.width, this.seconds)
                row: int | None = 0
                while row is not None:
                    guesses = draft.children[row]
                    token = self.accept(
                        Row(rows[row], history, guesses, draft.proposals.get(row)), self.sampler
                    )
                    if self.sampler.constraint:
                        self.sampler.constraint.commit(token)
                    history.append(token)
                    row = guesses.get(token)
                    if source := draft.sources[row - 1] if row else None:
                        tally.accepted[source] += 1
                        this.accepted += 1
                    yield Token(token, source)
                    if token in self.end_tokens or len(history) == end:
                        return
                # A round commits one token of the main model's own after the draft: leave room for it.
                draft = self.strategy.propose(history, depth=end - len(history) - 1)
                tally.drafted.update(draft.sources)
        finally:
            self.main.rewind(history)
            self.strategy.finish(history)
