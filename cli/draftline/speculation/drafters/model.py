"""Guesses from a small model. They take a pass, so it guesses only at nodes that it was told to read."""

from collections.abc import Iterable, Sequence

import numpy as np

from draftline.speculation.drafters.drafter import SHORTLIST, Drafter, Guess, Node, guesses_from
from draftline.speculation.drafters.likely_tokens import LikelyTokens
from draftline.speculation.model import MAX_WIDTH, CachedModel, Logits
from draftline.speculation.sampling import Sampler, Shortlist, likeliest

_CONFIDENCE_CANDIDATES = 10


class DraftModel(Drafter):
    name = "model"

    def __init__(
        self,
        model: CachedModel,
        sampler: Sampler,
        main_vocab_size: int,
        min_probability: float = 0.0,
        likely: LikelyTokens | None = None,
    ) -> None:
        self._model = model
        self._likely = likely
        self._sampler = sampler
        self._main_vocab_size = main_vocab_size
        self._min_probability = min_probability
        self._history: list[int] = []
        self._rows: dict[Node, int] = {}
        self._guesses: dict[Node, list[Guess]] = {}

    @property
    def room(self) -> int:
        """How many more nodes it can read in this round."""
        return min(self._model.context_size - len(self._history) + 1, MAX_WIDTH) - len(self._rows)

    @property
    def width(self) -> int:
        """How many tokens its last pass read."""
        return self._model.width

    def read_prompt(self, prompt: Sequence[int]) -> bool:
        """Returns whether that took a pass."""
        self.follow(prompt)
        if self.room <= 0 or self._model.rewind(self._history) == len(prompt):
            return False
        self._model.score(self._history, outputs=0)
        return True

    def follow(self, history: Sequence[int]) -> None:
        self._history += (new := self._known(history[len(self._history) :]))
        if self._likely:
            self._likely.follow(new)
        self._rows.clear()
        self._guesses.clear()

    def settle(self) -> int:
        """Drop all but the history from its cache. Returns how many tokens of that it has yet to read."""
        return len(self._history) - self._model.rewind(self._history)

    def score(self, nodes: Sequence[Node], earlier: int = 0) -> Logits:
        """One pass. Parents come first, and the root first of all, after `earlier` tokens of the history."""
        for node in nodes:
            self._rows[node] = len(self._rows)
        below = [(node.recent[-1], self._rows[node.parent]) for node in nodes if node.parent]
        tokens, parents = self._known([token for token, _ in below]), [row for _, row in below]
        if nodes[0].parent:
            rows = self._model.grow(tokens, parents)
        else:
            rows = self._model.score(self._history, earlier + 1, tokens, parents)
        return rows[:, : self._main_vocab_size]

    def is_sure(self, logits: Logits) -> bool:
        return not self._min_probability or confidence(logits) >= self._min_probability

    def digest(self, node: Node, logits: Logits) -> Shortlist:
        """Turn a row of `score` into the guesses for its node."""
        scored = self._sampler.shortlist(logits, node.recent, SHORTLIST, node.position)
        sure = self.is_sure(logits)
        self._guesses[node] = guesses_from(scored, node.position, self._sampler) if sure else []
        return scored

    def has_read(self, node: Node) -> bool:
        return node in self._guesses

    def readable(self, nodes: Iterable[Node]) -> set[Node]:
        """Those of some nodes, parents first, that it has yet to read and could read in one pass."""
        tip, found = next(reversed(self._rows), None), set()
        for node in nodes:
            if not self.has_read(node) and (self._model.can_branch or node.parent is tip):
                found.add(tip := node)
        return found

    def guess(self, node: Node) -> list[Guess]:
        return self._guesses.get(node, [])

    def _known(self, tokens: Sequence[int]) -> list[int]:
        """A vocabulary may be padded less than the main model's. A stand-in id only worsens a guess."""
        size = self._model.vocab_size
        return [token if token < size else 0 for token in tokens]


def confidence(logits: Logits) -> float:
    """llama.cpp's draft probability: the top token's share among the top ten, at temperature 1."""
    top = logits[likeliest(logits, _CONFIDENCE_CANDIDATES)].astype(np.float64)
    return float(1 / np.exp(top - top[0]).sum())
