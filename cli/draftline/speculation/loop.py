"""The one decoding loop: propose, score, accept, commit."""

from collections.abc import Container, Generator, Sequence
from dataclasses import dataclass

from draftline.speculation.acceptance import Rule, Token
from draftline.speculation.draft import Draft, Drafter
from draftline.speculation.model import CachedModel
from draftline.speculation.sampling import Sampler


@dataclass
class Tally:
    cached: int = 0
    rounds: int = 0
    drafted: int = 0
    accepted: int = 0


@dataclass(frozen=True)
class Loop:
    main: CachedModel
    drafter: Drafter
    sampler: Sampler
    accept: Rule
    end_tokens: Container[int]

    def run(self, prompt: Sequence[int], limit: int, tally: Tally) -> Generator[Token, None, None]:
        """Yield up to `limit` tokens, which must fit in the context. An end token is the last.

        However it ends, the caches are left holding nothing but tokens that were yielded.
        """
        history = list(prompt)
        end = len(history) + limit
        try:
            tally.cached = self.main.rewind(history[:-1])
            self.drafter.read(history)
            draft = Draft()
            while True:
                rows = self.main.score([*history, *draft.tokens], outputs=len(draft.tokens) + 1)
                for token in self.accept(draft, rows, history, self.sampler):
                    history.append(token.id)
                    tally.accepted += token.drafted
                    yield token
                    if token.id in self.end_tokens or len(history) == end:
                        return
                # A round commits one token of the main model's own after the draft: leave room for it.
                draft = self.drafter.propose(history, depth=end - len(history) - 1)
                tally.rounds += 1
                tally.drafted += len(draft.tokens)
        finally:
            self.main.rewind(history)
            self.drafter.finish(history)
