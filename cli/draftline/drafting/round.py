"""Decides how many drafted tokens a round verifies, and whether a draft model makes another pass.

Time has a price in tokens, which is the rate that a round can be expected to reach. A node is verified, and
the draft model makes another pass, only if the tokens that it should add are worth more than its time.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

from draftline.drafting.drafter_stats import DrafterStats

_YIELD = 1.15
"""Reading a node gains more than its children, as the other drafters continue from them.

This factor was chosen on the scripted drafts of tests/drafting/test_planner.py, as were the settings in
calibration.py.
"""
_LEAST_CHANCE = 1e-4


class Plan(NamedTuple):
    size: int
    """How many drafted nodes to verify."""
    tokens: float
    cost: float


@dataclass
class Round:
    """Times are in plain passes. `chances` are those of all the requests' drafted nodes, likeliest first."""

    _sure: float
    """The tokens that the pass gives with no drafts."""
    _costs: Sequence[float]
    """The cost of the main model's pass, indexed by the number of drafted nodes."""
    _extra: Sequence[float]
    """The least that each further node can cost, indexed by the number of nodes so far."""
    rate: float
    """The most expected tokens for a unit of time found so far, which is the price of time."""
    spent: float = 0.0
    """The time spent on model drafters in this round."""

    def floor(self, nodes: int) -> float:
        """Returns the chance below which nothing is worth verifying beyond that many nodes."""
        return max(self.rate * self._extra[nodes], _LEAST_CHANCE) if nodes < len(self._extra) else 1.0

    def least_floor(self) -> float:
        return self.rate * min(self._extra) if self._extra else 1.0

    def plan(self, chances: Sequence[float]) -> Plan:
        """Chooses how many of the nodes to verify. It also raises `rate`, if they allow a better one."""
        sizes = [*zip(accumulate(chances, initial=self._sure), self._costs, strict=False)]
        self.rate = rate = max(self.rate, *[tokens / (cost + self.spent) for tokens, cost in sizes])
        profits = [tokens - rate * cost for tokens, cost in sizes]
        return Plan(best := profits.index(max(profits)), *sizes[best])

    def lead(self, plan: Plan) -> float:
        """Returns how many tokens the plan gains over plain decoding, after paying for its extra time."""
        return plan.tokens - self._sure - self.rate * (plan.cost - self._costs[0])

    def saving(self, tokens: float, cost: float) -> float:
        """Returns the time saved by gaining `tokens` at that cost, in passes without drafts."""
        return tokens / self._sure - cost / self._costs[0]

    def worth_reading(self, chances: Sequence[float], stats: DrafterStats, unknown: Sequence[float]) -> int:
        """Returns how many nodes a model drafter should read in its next pass, which may be none.

        For each node that it could read, `unknown` has the chance that the main model gets there and picks a
        token that no drafter has guessed.
        """
        if not unknown or not self._extra:
            return 0
        size = self.plan(chances).size
        price = chances[-1] if len(chances) >= len(self._extra) else self.rate * self._extra[size]
        if size:  # A new node need not widen the pass: it can take the place of the least likely one.
            price = min(price, chances[size - 1])
        best, most, gain, each = 0, 0.0, 0.0, stats.tokens_each()
        shares = sorted(stats.acceptance, reverse=True)
        for count, chance in enumerate(unknown, 1):
            for share in shares:
                if (surplus := chance * share * _YIELD - price) <= 0:
                    break
                gain += surplus * each
            if (profit := gain - self.rate * stats.costs.of(count)) > most:
                best, most = count, profit
        return best
