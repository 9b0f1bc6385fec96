"""From the drafters' confidences at one node to the chance that the main model picks each token.

Each guess adds evidence for its token, so drafters that agree count for more than either. The tokens share
the chance with "none of them" through a softmax. The weights are learnt from every row that the main model
scores, by one Newton step a round, and drift back to where they began when there is nothing to learn from.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from draftline.speculation.drafters.drafter import Guess

Weights = tuple[float, float, float, float]
"""Of a drafter's making the guess, of its coming first, of log(confidence) and of -log(1 - confidence)."""

_DOUBT_OF_BIAS, _DOUBT = 1.2, (0.5, 1.0, 0.25, 0.25)
_MEMORY = 0.995
_SUREST = 0.999


class Option(NamedTuple):
    share: float
    """The chance that it is picked, if its parent is."""
    token: int
    evidence: list[float]


class Calibration:
    def __init__(self, bias: float, weights: Mapping[str, Weights]) -> None:
        self._columns = {name: 1 + len(_DOUBT) * at for at, name in enumerate(weights)}
        self._start = np.array([bias, *(weight for own in weights.values() for weight in own)])
        self._start_doubt = np.diag(np.square([_DOUBT_OF_BIAS, *_DOUBT * len(weights)]))
        self._doubt = self._start_doubt
        self._weights: list[float] = self._start.tolist()

    def options(self, guesses: Mapping[str, Sequence[Guess]]) -> list[Option]:
        """Likeliest first."""
        weights = self._weights
        scores: dict[int, float] = {}
        evidence: dict[int, list[float]] = {}
        for name, own in guesses.items():
            at = self._columns[name]
            made, first, of_low, of_high = weights[at : at + 4]
            for rank, (token, confidence) in enumerate(own):
                if token not in scores:
                    scores[token], evidence[token] = weights[0], [1.0] + [0.0] * (len(weights) - 1)
                low, high = math.log(confidence), -math.log1p(-min(confidence, _SUREST))
                evidence[token][at : at + 4] = 1.0, not rank, low, high
                scores[token] += made + first * (not rank) + of_low * low + of_high * high
        odds = {token: math.exp(min(score, 50)) for token, score in scores.items()}
        total = 1 + sum(odds.values())
        return sorted(
            (Option(own / total, token, evidence[token]) for token, own in odds.items()), reverse=True
        )

    def learn(self, outcomes: Sequence[tuple[Sequence[Option], int]]) -> None:
        """From the options at some nodes, each with the token that was picked there."""
        outcomes = [outcome for outcome in outcomes if outcome[0]]
        if not outcomes:
            return
        evidence = np.array([option.evidence for options, _ in outcomes for option in options])
        shares = np.array([option.share for options, _ in outcomes for option in options])
        picked = np.array([option.token == token for options, token in outcomes for option in options])
        starts = np.cumsum([0, *(len(options) for options, _ in outcomes[:-1])])

        weighted = evidence * shares[:, None]
        expected = np.add.reduceat(weighted, starts)
        slopes = np.add.reduceat(evidence * picked[:, None], starts) - expected
        # The likelihood is nearly flat where a sure guess was wrong. The slopes keep the step short there.
        curvature = (evidence.T @ weighted - expected.T @ expected + slopes.T @ slopes) / 2

        doubt = _MEMORY**2 * self._doubt + (1 - _MEMORY**2) * self._start_doubt
        self._doubt = np.linalg.solve(np.eye(len(doubt)) + doubt @ curvature, doubt)
        step = self._doubt @ slopes.sum(axis=0)
        self._weights = (self._start + _MEMORY * (self._weights - self._start) + step).tolist()
