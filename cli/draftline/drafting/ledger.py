"""A costly drafter's record: what its passes cost, how often it is right, and whether to pause it."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from draftline.drafting.costs import Costs

_PRIOR_ACCEPTANCE = np.array([0.71, 0.113, 0.044, 0.015, 0.015, 0.009, 0.005, 0.007, 0.005, 0.004])
"""What `scripts/bench fit` prints for the SmolLM2 pair."""
_PRIOR_ROWS, _ROWS_REMEMBERED = 6, 40

_FIRST_CREDIT, _MOST_CREDIT, _MOST_DEBT = 0.5, 3.0, 0.3
"""Where drafting gains only a little, a few unlucky rounds must not pause it."""
_POOR = 0.4
"""One that was right less often than this starts paused, or every command would lose time on it anew."""


class Ledger:
    """Its credit and its budget are times, counted in passes of the main model without drafts."""

    def __init__(self, slope: float, seconds: Mapping[int, float], acceptance: Sequence[float]) -> None:
        """`acceptance` may be an earlier ledger's. It counts half, being from its last few rounds."""
        self.costs = Costs(slope, seconds)
        self.acceptance = _PRIOR_ACCEPTANCE.copy()
        """How often its first, second, ... guess is right."""
        self.reach = 1
        """As `Source.reach`."""
        self._rows = float(_PRIOR_ROWS)
        self._credit = _FIRST_CREDIT
        """What it may yet lose before it is paused."""
        self._probe_budget = 0.0
        if len(acceptance) == len(self.acceptance) and acceptance[0] < _POOR:
            self.acceptance, self._credit = np.array(acceptance, np.float64), 0.0
        elif len(acceptance) == len(self.acceptance):
            self.acceptance, self._credit = (self.acceptance + acceptance) / 2, _MOST_CREDIT

    @property
    def is_paused(self) -> bool:
        return self._credit <= 0

    def passes_for(self, lengths: NDArray[np.intp]) -> NDArray[np.intp]:
        return -(-lengths // self.reach)

    def tokens_each(self) -> float:
        """That a pass should bring, for each one that it guesses right at the node that it reads."""
        return float((self.acceptance[0] ** np.arange(self.reach)).sum())

    def allow(self, time: float) -> None:
        """Its share of the time that goes to exploration."""
        self._credit += time / 2
        self._probe_budget += time

    def record_gain(self, time: float) -> None:
        """What its passes in a round are expected to have saved, which may be less than nothing."""
        self._credit = max(min(self._credit + time, _MOST_CREDIT), -_MOST_DEBT)
        self._probe_budget = 0.0

    def should_probe(self, missed: int, plain_seconds: float) -> bool:
        """Whether, while it is not in use, it should catch up and show how well it would have done."""
        is_known = self.costs.timed or self.costs.measured
        return not is_known or self._probe_budget * plain_seconds >= self.costs.of(missed)

    def record_probe(self) -> None:
        self._probe_budget = 0.0

    def record_ranks(self, ranks: Sequence[int | None]) -> None:
        """Where the main model's pick stood among its guesses, at some nodes."""
        if ranks:
            hits = np.bincount([rank for rank in ranks if rank is not None], minlength=len(self.acceptance))
            # The rows of one round are alike, so a wide one does not outweigh all before it.
            weight = min(len(ranks), _ROWS_REMEMBERED / 3)
            self._rows = min(self._rows + weight, _ROWS_REMEMBERED)
            self.acceptance += (hits / len(ranks) - self.acceptance) * weight / self._rows
