"""Turns the drafters' confidences at one node into the chance that the main model picks each token.

Each guess adds evidence for its token, so drafters that agree count for more than either. The tokens share
the chance with "none of them" through a softmax: a multinomial logistic regression. Its weights are learnt
from every row that the main model scores, by at most one Newton step a round, and drift back when there is
nothing to learn from.
"""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from draftline.drafting.drafters.drafter import Guess

Weights = tuple[float, float, float, float]
"""A drafter's weights for: making the guess, ranking it first, log(confidence), -log(1 - confidence)."""

Vector = NDArray[np.float64]

_BIAS_DEVIATION, _DEVIATIONS = 1.2, (1.0, 1.5, 0.35, 0.35)
"""Standard deviations: how far another pair's weights are taken to lie from the starting ones."""
_MEMORY = 0.999
_LONGEST_STEP = 2.0
"""The most that one round may change the log-odds of an option."""
_SUREST = 0.999
_BATCH, _RAMP = 16, 4
"""The outcomes to collect for each step. It starts at one, and grows by one every `_RAMP` steps."""

_BLIND_WEIGHTS: Weights = (-2.0, 5.5, 0.0, 0.0)
"""Starting weights that ignore confidence. They give a first guess about 0.8, and the others nearly 0."""
_FIRST_LEAD, _MOST_LEAD = 1.0, 8.0
"""The first value and the limit of the full regression's lead over the blind one, in log-likelihood."""


Guesses = Mapping[str, Sequence[Guess]]
"""Each drafter's guesses at one node."""

Option = tuple[float, int]
"""The chance that the main model picks a token, given that it reaches the node, and that token."""

Outcome = tuple[Guesses, int]
"""The guesses at a node, and the token that was picked there."""


class Observations:
    """Outcomes as arrays, with a row for each guessed token."""

    def __init__(self, outcomes: Sequence[Outcome], columns: Mapping[str, int]) -> None:
        """Each outcome must have at least one guess. `columns` says where each drafter's weights start."""
        rows: dict[tuple[int, int], list[float]] = {}
        blank, starts = [1.0] + [0.0] * len(_DEVIATIONS) * len(columns), []
        for number, (guesses, _) in enumerate(outcomes):
            starts.append(len(rows))
            for name, own in guesses.items():
                at = columns[name]
                for rank, (token, sure) in enumerate(own):
                    row = rows.setdefault((number, token), blank.copy())
                    row[at : at + 4] = 1.0, not rank, math.log(sure), -math.log1p(-min(sure, _SUREST))
        self.evidence = np.array([*rows.values()])
        self._picked = np.array([token == outcomes[number][1] for number, token in rows])
        self._starts, self._counts = np.array(starts), np.diff([*starts, len(rows)])

    def likelihood(self, weights: Vector) -> tuple[float, Vector, Vector]:
        """Returns the log-likelihood of the outcomes, its gradient, and its negated Hessian."""
        scores = np.minimum(self.evidence @ weights, 50)
        odds = np.exp(scores)
        totals = 1 + np.add.reduceat(odds, self._starts)
        shares = odds / np.repeat(totals, self._counts)
        weighted = self.evidence * shares[:, None]
        expected = np.add.reduceat(weighted, self._starts)
        logarithm = float(scores @ self._picked - np.log(totals).sum())
        curvature = self.evidence.T @ weighted - expected.T @ expected
        return logarithm, (self._picked - shares) @ self.evidence, curvature


class _Regression:
    def __init__(self, start: Vector, deviations: Vector) -> None:
        self._start, self._start_covariance = start, np.diag(np.square(deviations))
        self.weights, self.covariance = start, self._start_covariance

    def learn(self, seen: Observations) -> float:
        """Takes one Newton step. Returns the log-likelihood of the observations before that step."""
        logarithm, slope, curvature = seen.likelihood(self.weights)
        covariance = _MEMORY**2 * self.covariance + (1 - _MEMORY**2) * self._start_covariance
        self.covariance = np.linalg.solve(np.eye(len(covariance)) + covariance @ curvature, covariance)
        step = self.covariance @ slope
        # The likelihood is nearly flat where a sure guess was wrong, so a whole Newton step would go too far.
        step *= _LONGEST_STEP / max(np.abs(seen.evidence @ step).max(), _LONGEST_STEP)
        self.weights = self._start + _MEMORY * (self.weights - self._start) + step
        return logarithm


class Calibration:
    """Predicts the main model's picks from the drafters' guesses.

    Some draft models are no more confident when they are right, and a regression is slow to find that out. So
    for a `doubted` drafter, a second, "blind" regression runs beside the full one and sees only the order of
    that drafter's guesses. Whichever has lately predicted the picks better is used.
    """

    def __init__(self, bias: float, weights: Mapping[str, Weights], doubted: str | None = None) -> None:
        self.columns = {name: 1 + len(_DEVIATIONS) * at for at, name in enumerate(weights)}
        start = np.array([bias, *(weight for own in weights.values() for weight in own)], np.float64)
        deviations = np.array([_BIAS_DEVIATION, *_DEVIATIONS * len(weights)])
        self._full, self._blind = _Regression(start, deviations), None
        if doubted:
            at, blind_start, blind_deviations = self.columns[doubted], start.copy(), deviations.copy()
            blind_start[at : at + 4], blind_deviations[at + 2 : at + 4] = _BLIND_WEIGHTS, 0
            self._blind = _Regression(blind_start, blind_deviations)
        self._lead = _FIRST_LEAD
        self._unlearnt: list[Outcome] = []
        self._steps = 0
        self.weights: list[float] = start.tolist()
        """The weights of the regression that is in use."""

    def options(self, guesses: Guesses) -> list[Option]:
        """Merges the drafters' guesses at one node into options, likeliest first."""
        weights = self.weights
        scores: dict[int, float] = {}
        for name, own in guesses.items():
            if own:
                made, first, of_low, of_high = weights[(at := self.columns[name]) : at + 4]
                for token, sure in own:
                    score = made + first + of_low * math.log(sure) - of_high * math.log1p(-min(sure, _SUREST))
                    scores[token], first = scores.get(token, weights[0]) + score, 0.0
        if not scores:
            return []
        odds = [math.exp(min(score, 50)) for score in scores.values()]
        total = 1 + sum(odds)
        return sorted(zip([own / total for own in odds], scores, strict=True), reverse=True)

    def learn(self, outcomes: Sequence[Outcome]) -> None:
        self._unlearnt += [outcome for outcome in outcomes if any(outcome[0].values())]
        if len(self._unlearnt) < min(1 + self._steps // _RAMP, _BATCH):
            return
        self._steps += 1
        seen, self._unlearnt = Observations(self._unlearnt, self.columns), []
        logarithm = self._full.learn(seen)
        if self._blind:
            self._lead = min(max(self._lead + logarithm - self._blind.learn(seen), -_MOST_LEAD), _MOST_LEAD)
        self.weights = (self._blind if self._blind and self._lead < 0 else self._full).weights.tolist()
