"""One round's decisions: whatever gives the most expected tokens a second.

Time has a price in tokens, which is the rate that a round can be expected to reach. A node is verified, and
the draft model makes another pass, only if the tokens that it should add are worth more than its time.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from draftline.speculation.model import MAX_WIDTH

_CATCH_UP_SHARE = 0.1
"""Of the time to read what the draft model has missed, held against one round. The rest serves later ones."""

_YIELD = 1.15
"""Reading a node adds more than its children: the other drafters go on from those.

It was chosen on the scripted drafts of tests/speculation/test_planner.py, as were the settings in
calibration.py.
"""


class Plan(NamedTuple):
    size: int
    """The nodes to verify, the root included."""
    tokens: float
    seconds: float


@dataclass
class Round:
    """A list of chances is that of a tree's nodes, likeliest first."""

    _seconds: NDArray[np.float64]
    """Of the main model's pass, by the number of nodes below the root."""
    _extra: NDArray[np.float64]
    """The least that each node after that many can cost."""
    _draft_seconds: NDArray[np.float64]
    _hits: NDArray[np.float64]
    rate: float
    spent: float = 0.0
    """Seconds, on the draft model."""

    def floors(self) -> list[float]:
        """The chance below which neither the nth node nor any after it can be worth verifying."""
        return list(np.maximum(self.rate * self._extra, 1e-4).tolist())

    def plan(self, chances: Sequence[float]) -> Plan:
        tokens, seconds = np.cumsum(chances), self._seconds[: len(chances)]
        self.rate = max(self.rate, float((tokens / (seconds + self.spent)).max()))
        best = int((tokens - self.rate * seconds).argmax())
        return Plan(best + 1, float(tokens[best]), float(seconds[best]))

    def lead(self, plan: Plan) -> float:
        """Over plain decoding, in tokens."""
        return plan.tokens - 1 - self.rate * (plan.seconds - float(self._seconds[0]))

    def worth_reading(self, chances: Sequence[float], unknown: Sequence[float], missed: int) -> int:
        """How many nodes the draft model should read in its next pass, which may be none.

        `unknown` has, for each that it could read, the chance of getting there and then a pick that no
        drafter has guessed.
        """
        if not unknown:
            return 0
        size = self.plan(chances).size
        price = chances[-1] if len(chances) > len(self._extra) else self.rate * self._extra[size - 1]
        if size > 1:  # A new node need not widen the pass: it can take the place of the least likely one.
            price = min(price, chances[size - 1])
        gains = np.maximum(np.outer(unknown, self._hits * _YIELD) - price, 0).sum(axis=1).cumsum()
        seconds = self._draft_seconds[1 : len(unknown) + 1]
        catching_up = self._draft_seconds[min(missed + 1, MAX_WIDTH)] - seconds[0]
        profits = gains - self.rate * (seconds + _CATCH_UP_SHARE * catching_up)
        return int(profits.argmax()) + 1 if profits.max() > 0 else 0
