"""Wraps a drafter that knows nothing of the grammar, and drops the guesses that the grammar forbids."""

from collections.abc import Sequence
from itertools import compress

import numpy as np

from draftline.decoding.constraint import Constraint
from draftline.decoding.sampler import Shortlist
from draftline.drafting.drafters.drafter import Drafter, Guess, Node


class GrammarFilter(Drafter):
    def __init__(self, drafter: Drafter, constraint: Constraint) -> None:
        self.name, self.learns = drafter.name, drafter.learns
        self._drafter, self._constraint = drafter, constraint

    def follow(self, history: Sequence[int]) -> None:
        self._drafter.follow(history)

    def guess(self, node: Node) -> list[Guess]:
        guesses = self._drafter.guess(node)
        tokens = np.array([token for token, _ in guesses], np.intp)
        return guesses and list(
            compress(guesses, self._constraint.allows(node.recent, node.position, tokens))
        )

    def learn(self, node: Node, scored: Shortlist, *, by_main: bool) -> None:
        self._drafter.learn(node, scored, by_main=by_main)
