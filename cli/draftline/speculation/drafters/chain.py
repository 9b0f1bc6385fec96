"""The classic drafter: a small model continues the text, one token at a time."""

from collections.abc import Container, Sequence
from dataclasses import dataclass

import numpy as np

from draftline.speculation.draft import Draft
from draftline.speculation.model import CachedModel, Logits
from draftline.speculation.sampling import Sampler, likeliest

_CONFIDENCE_CANDIDATES = 10


@dataclass(frozen=True)
class ChainDrafter:
    model: CachedModel
    sampler: Sampler
    """The main model's own, noise included: the closer the two models, the more often they agree."""
    main_vocab_size: int
    end_tokens: Container[int]
    longest: int
    shortest: int = 0
    min_probability: float = 0.0

    def read(self, prompt: Sequence[int]) -> None:
        if len(prompt) < self.model.context_size:
            self.model.score(self._readable(prompt), outputs=0)

    def propose(self, history: Sequence[int], depth: int) -> Draft:
        depth = min(depth, self.longest, self.model.context_size - len(history) + 1)
        if depth < max(self.shortest, 1):
            return Draft()
        path = self._readable(history)
        for _ in range(depth):
            logits = self.model.score(path, outputs=1)[0, : self.main_vocab_size]
            if self.min_probability and confidence(logits) < self.min_probability:
                break
            path.append(self.sampler.pick(logits, path))
            if path[-1] in self.end_tokens:
                break
        tokens = tuple(path[len(history) :])
        return Draft(tokens) if len(tokens) >= self.shortest else Draft()

    def finish(self, history: Sequence[int]) -> None:
        self.model.rewind(self._readable(history))

    def _readable(self, history: Sequence[int]) -> list[int]:
        """A vocabulary may be padded less than the main model's. A stand-in id only worsens a guess."""
        size = self.model.vocab_size
        if size >= self.main_vocab_size:
            return list(history)
        return [token if token < size else 0 for token in history]


def confidence(logits: Logits) -> float:
    """llama.cpp's draft probability: the top token's share among the top ten, at temperature 1."""
    top = logits[likeliest(logits, _CONFIDENCE_CANDIDATES)].astype(np.float64)
    return float(1 / np.exp(top - top[0]).sum())
