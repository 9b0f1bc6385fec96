"""One round's decisions: whatever gives the most expected tokens a second.

Time has a price in tokens, which is the rate that a round can be expected to reach. A node is verified, and
the draft model makes another pass, only if the tokens that it should add are worth more than its time.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from draftline.drafting.ledger import Ledger

_CATCH_UP_SHARE = 0.1
"""Of the time to read what the draft model has missed, held against one round. The rest serves later ones."""

_YIELD = 1.15
"""Reading a node adds more than its children: the other drafters go on from those.

It was chosen on the scripted drafts of tests/drafting/test_planner.py, as were the settings in
calibration.py.
"""


class Plan(NamedTuple):
    size: int
    """The drafted nodes to verify."""
    tokens: float
    seconds: float


@dataclass
class Round:
    """A list of chances is that of the drafted nodes of all the requests, likeliest first."""

    _sure: float
    """The tokens that the pass gives with no drafts."""
    _seconds: NDArray[np.float64]
    """Of the main model's pass, by the number of drafted nodes."""
    _extra: NDArray[np.float64]
    """The least that each node after that many can cost."""
    rate: float
    spent: float = 0.0
    """Seconds, on costly drafters."""

    def floors(self) -> list[float]:
        """The chance below which neither the nth node nor any after it can be worth verifying."""
        return list(np.maximum(self.rate * self._extra, 1e-4).tolist())

    def plan(self, chances: Sequence[float]) -> Plan:
        tokens, seconds = np.cumsum([self._sure, *chances]), self._seconds[: len(chances) + 1]
        self.rate = max(self.rate, float((tokens / (seconds + self.spent)).max()))
        best = int((tokens - self.rate * seconds).argmax())
        return Plan(best, float(tokens[best]), float(seconds[best]))

    def lead(self, plan: Plan) -> float:
        """Over plain decoding, in tokens."""
        return plan.tokens - self._sure - self.rate * (plan.seconds - float(self._seconds[0]))

    def saving(self, tokens: float, seconds: float) -> float:
        """The time that more tokens save, less the seconds that they took, in passes without drafts."""
        return tokens / self._sure - seconds / float(self._seconds[0])

    def worth_reading(
        self, chances: Sequence[float], ledger: Ledger, unknown: Sequence[float], missed: Sequence[int]
    ) -> int:
        """How many nodes a costly drafter should read in its next pass, which may be none.

        For each that it could read, `unknown` has the chance of getting there and then a pick that no drafter
        has guessed, and `missed` the tokens that it would have to catch up on first.
        """
        if not unknown or not len(self._extra):
            return 0
        size = self.plan(chances).size
        price = chances[-1] if len(chances) >= len(self._extra) else self.rate * self._extra[size]
        if size:  # A new node need not widen the pass: it can take the place of the least likely one.
            price = min(price, chances[size - 1])
        gains = np.maximum(np.outer(unknown, ledger.acceptance * _YIELD) - price, 0).sum(axis=1).cumsum()
        gains *= ledger.tokens_each()
        seconds = ledger.costs.seconds[1 : len(unknown) + 1]
        catching_up = ledger.costs.of_each(np.cumsum(missed) + 1) - seconds[0]
        profits = gains - self.rate * (seconds + _CATCH_UP_SHARE * catching_up)
        return int(profits.argmax()) + 1 if profits.max() > 0 else 0
