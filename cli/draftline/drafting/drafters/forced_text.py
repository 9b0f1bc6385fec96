"""Guesses the text that a grammar leaves no choice about, such as the rest of a required key.

It is drafted and not simply written, because the model still chooses how to split it into tokens.
"""

from draftline.decoding.constraint import Constraint
from draftline.drafting.drafters.drafter import Drafter, Guess, Node


class ForcedText(Drafter):
    name = "grammar"

    def __init__(self, constraint: Constraint | None) -> None:
        self._constraint = constraint

    def guess(self, node: Node) -> list[Guess]:
        return self._constraint.forced(node.recent, node.position) if self._constraint else []
