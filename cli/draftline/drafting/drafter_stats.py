"""A model drafter's record: what its passes cost, how often it is right, and whether to pause it."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from draftline.drafting.cost_model import CostModel

_PRIOR_ACCEPTANCE = np.array([0.71, 0.113, 0.044, 0.015, 0.015, 0.009, 0.005, 0.007, 0.005, 0.004])
"""How often each rank of guess is right, as `scripts/bench fit` prints it for the SmolLM2 pair."""
_PRIOR_ROWS, _ROWS_REMEMBERED = 6, 40

_FIRST_MARGIN, _MOST_MARGIN, _LEAST_MARGIN = 0.5, 3.0, -0.3
"""Saved time builds up a margin, so that a few unlucky rounds do not pause a drafter that gains."""
_POOR = 0.4
"""A drafter whose first guess was right less often starts paused, or every command would lose time on it."""


class DrafterStats:
    """The margin and the probe budget are times, in units of one pass of the main model without drafts."""

    def __init__(self, slope: float, seconds: Mapping[int, float], acceptance: Sequence[float]) -> None:
        """`acceptance` may come from an earlier run. It counts half, as it reflects only a few rounds."""
        self.costs = CostModel(slope, seconds)
        self.acceptance = _PRIOR_ACCEPTANCE.copy()
        """How often its first, second, ... guess is right."""
        self.reach = 1
        """How many tokens ahead one pass lets the drafter guess: see `Source.reach`."""
        self._rows = float(_PRIOR_ROWS)
        self._margin = _FIRST_MARGIN
        """The time that the drafter may still lose before it is paused."""
        self._probe_budget = 0.0
        if len(acceptance) == len(self.acceptance) and acceptance[0] < _POOR:
            self.acceptance, self._margin = np.array(acceptance, np.float64), 0.0
        elif len(acceptance) == len(self.acceptance):
            self.acceptance, self._margin = (self.acceptance + acceptance) / 2, _MOST_MARGIN

    @property
    def is_paused(self) -> bool:
        return self._margin <= 0

    def passes_for(self, lengths: NDArray[np.intp]) -> NDArray[np.intp]:
        return -(-lengths // self.reach)

    def tokens_each(self) -> float:
        """Returns the tokens expected from a pass for each right first guess. It is 1 if `reach` is 1."""
        return float((self.acceptance[0] ** np.arange(self.reach)).sum())

    def allow(self, time: float) -> None:
        """Grants the drafter some exploration time, which goes towards probing it and resuming it."""
        self._margin += time / 2
        self._probe_budget += time

    def record_gain(self, time: float) -> None:
        """Records the time that the drafter's passes are expected to save in a round. It may be negative."""
        self._margin = max(min(self._margin + time, _MOST_MARGIN), _LEAST_MARGIN)
        self._probe_budget = 0.0

    def should_probe(self, missed: int, plain_seconds: float) -> bool:
        """Returns whether it is time to test an unused drafter, which must first read `missed` tokens."""
        is_known = self.costs.timed or self.costs.measured
        return not is_known or self._probe_budget * plain_seconds >= self.costs.of(missed)

    def record_probe(self) -> None:
        self._probe_budget = 0.0

    def record_ranks(self, ranks: Sequence[int | None]) -> None:
        """Records the rank of the main model's pick among the guesses at some nodes. None means a miss."""
        if ranks:
            hits = np.bincount([rank for rank in ranks if rank is not None], minlength=len(self.acceptance))
            # The rows of one round are alike, so a wide one does not outweigh all before it.
            weight = min(len(ranks), _ROWS_REMEMBERED / 3)
            self._rows = min(self._rows + weight, _ROWS_REMEMBERED)
            self.acceptance += (hits / len(ranks) - self.acceptance) * weight / self._rows
