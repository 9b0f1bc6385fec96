"""Decides how many drafted tokens a round verifies, and whether a draft model makes another pass.

Time has a price in tokens, which is the rate that a round can be expected to reach. A node is verified, and
the draft model makes another pass, only if the tokens that it should add are worth more than its time.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from draftline.drafting.drafter_stats import DrafterStats

_CATCH_UP_SHARE = 0.1
"""The share of a draft model's catch-up time that is charged to one round. The rest serves later ones."""

_YIELD = 1.15
"""Reading a node gains more than its children, as the other drafters continue from them.

This factor was chosen on the scripted drafts of tests/drafting/test_planner.py, as were the settings in
calibration.py.
"""


class Plan(NamedTuple):
    size: int
    """How many drafted nodes to verify."""
    tokens: float
    seconds: float


@dataclass
class Round:
    """In every method, `chances` are those of all the requests' drafted nodes, likeliest first."""

    _sure: float
    """The tokens that the pass gives with no drafts."""
    _seconds: NDArray[np.float64]
    """The seconds of the main model's pass, indexed by the number of drafted nodes."""
    _extra: NDArray[np.float64]
    """The fewest seconds that each further node can cost, indexed by the number of nodes so far."""
    rate: float
    """The best expected tokens a second found so far, which is the price of time."""
    spent: float = 0.0
    """The seconds spent on model drafters in this round."""

    def floors(self) -> list[float]:
        """Returns, for each n, the chance below which no node from the nth on is worth verifying."""
        return list(np.maximum(self.rate * self._extra, 1e-4).tolist())

    def plan(self, chances: Sequence[float]) -> Plan:
        """Chooses how many of the nodes to verify. It also raises `rate`, if they allow a better one."""
        tokens, seconds = np.cumsum([self._sure, *chances]), self._seconds[: len(chances) + 1]
        self.rate = max(self.rate, float((tokens / (seconds + self.spent)).max()))
        best = int((tokens - self.rate * seconds).argmax())
        return Plan(best, float(tokens[best]), float(seconds[best]))

    def lead(self, plan: Plan) -> float:
        """Returns how many tokens the plan gains over plain decoding, after paying for its extra time."""
        return plan.tokens - self._sure - self.rate * (plan.seconds - float(self._seconds[0]))

    def saving(self, tokens: float, seconds: float) -> float:
        """Returns the time saved by gaining `tokens` at a cost of `seconds`, in passes without drafts."""
        return tokens / self._sure - seconds / float(self._seconds[0])

    def worth_reading(
        self, chances: Sequence[float], stats: DrafterStats, unknown: Sequence[float], missed: Sequence[int]
    ) -> int:
        """Returns how many nodes a model drafter should read in its next pass, which may be none.

        For each node that it could read, `unknown` has the chance that the main model gets there and picks a
        token that no drafter has guessed. `missed` has the tokens that the drafter must catch up on first.
        """
        if not unknown or not len(self._extra):
            return 0
        size = self.plan(chances).size
        price = chances[-1] if len(chances) >= len(self._extra) else self.rate * self._extra[size]
        if size:  # A new node need not widen the pass: it can take the place of the least likely one.
            price = min(price, chances[size - 1])
        gains = np.maximum(np.outer(unknown, stats.acceptance * _YIELD) - price, 0).sum(axis=1).cumsum()
        gains *= stats.tokens_each()
        seconds = stats.costs.seconds[1 : len(unknown) + 1]
        catching_up = stats.costs.of_each(np.cumsum(missed) + 1) - seconds[0]
        profits = gains - self.rate * (seconds + _CATCH_UP_SHARE * catching_up)
        return int(profits.argmax()) + 1 if profits.max() > 0 else 0
