"""The classic chain: a small model continues the text, one token at a time."""

from collections.abc import Container, Sequence
from dataclasses import dataclass

from draftline.speculation.draft import Draft, Proposal, Strategy
from draftline.speculation.drafters.drafter import Drafter, Node
from draftline.speculation.drafters.model import DraftModel
from draftline.speculation.sampling import Sampler


@dataclass(frozen=True)
class Fixed(Strategy):
    model: DraftModel
    sampler: Sampler
    """The main model's own, noise included: the closer the two models, the more often they agree."""
    end_tokens: Container[int]
    longest: int
    shortest: int = 0

    def read(self, prompt: Sequence[int]) -> None:
        self.model.read_prompt(prompt)

    def propose(self, history: Sequence[int], depth: int) -> Draft:
        self.model.follow(history)
        depth = min(depth, self.longest, self.model.room)
        node = Node(history, len(history))
        proposals: list[Proposal] = []
        while self.shortest <= depth > len(proposals):
            (logits,) = self.model.score([node])
            if not self.model.is_sure(logits):
                break
            candidates = self.sampler.candidates(logits, node.recent, node.position)
            token = self.sampler.draw(candidates, node.position)
            proposals.append(Proposal(token, candidates))
            if token in self.end_tokens:
                break
            node = node.child(token)
        tokens = [token for token, _ in proposals] if len(proposals) >= self.shortest else []
        return Draft(tokens, range(len(tokens)), [self.model.name] * len(tokens), dict(enumerate(proposals)))

    def finish(self, history: Sequence[int]) -> None:
        self.model.follow(history)
        self.model.settle()


@dataclass(frozen=True)
class FixedRepeats(Strategy):
    """The same chain where there is no draft model."""

    repeats: Drafter
    end_tokens: Container[int]
    longest: int
    shortest: int = 0
    min_confidence: float = 0.0

    def read(self, prompt: Sequence[int]) -> None:
        self.repeats.follow(prompt)

    def propose(self, history: Sequence[int], depth: int) -> Draft:
        self.repeats.follow(history)
        node = Node(history, len(history))
        tokens: list[int] = []
        while len(tokens) < min(depth, self.longest) and (guesses := self.repeats.guess(node)):
            token, confidence = guesses[0]
            if confidence < self.min_confidence:
                break
            tokens.append(token)
            if token in self.end_tokens:
                break
            node = node.child(token)
        tokens = tokens if len(tokens) >= self.shortest else []
        return Draft(tokens, range(len(tokens)), [self.repeats.name] * len(tokens))
