"""What every drafter is: something that guesses the token after a node of the tree."""

from collections.abc import Sequence

import numpy as np

from draftline.speculation.sampling import PENALTY_WINDOW, Sampler, Shortlist

Guess = tuple[int, float]
"""A token, and its drafter's confidence between 0 and 1. The planner learns what that is worth."""

SHORTLIST = 16
"""How many of a row's likeliest tokens are worth keeping for guesses."""

_MOST_GUESSES, _LEAST_CONFIDENCE = 10, 0.004


class Node:
    """The history, followed by the tokens on the way down to here. It lives for one round."""

    __slots__ = ("parent", "position", "recent")

    def __init__(self, recent: Sequence[int], position: int, parent: "Node | None" = None) -> None:
        self.recent = tuple(recent[-PENALTY_WINDOW:])
        self.position = position
        """Of the token that follows."""
        self.parent = parent

    def child(self, token: int) -> "Node":
        return Node((*self.recent, token), self.position + 1, self)


class Drafter:
    name: str

    def follow(self, history: Sequence[int]) -> None:
        """A round starts. Within a request, each history goes on from the last."""

    def guess(self, node: Node) -> list[Guess]:
        """Best first. It has been asked about the node's parent before."""
        raise NotImplementedError

    def learn(self, node: Node, scored: Shortlist, *, by_main: bool) -> None:
        """One of the two models has scored what follows `node`."""


def guesses_from(scored: Shortlist, position: int, sampler: Sampler, trust: float = 1.0) -> list[Guess]:
    """The main model's noise is known, so what remains unsure is only how its logits differ from these."""
    scores = sampler.perturbed(scored, position)
    if sampler.temperature:
        # Noise cannot lift a token that the filters drop. How far below their cut it is here is a hint.
        cut = sampler.filtered(scored).scores[-1]
        scores = scores + np.minimum(scored.scores - cut, 0) / 2
    weights = np.exp(scores - scores.max())
    guesses = zip(scored.tokens.tolist(), (weights * (trust / weights.sum())).tolist(), strict=True)
    likely = [guess for guess in guesses if guess[1] >= _LEAST_CONFIDENCE]
    return sorted(likely, key=lambda guess: -guess[1])[:_MOST_GUESSES]
