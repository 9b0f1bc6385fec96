"""What lasts from round to round: pass costs, the draft model's record, and whether to pause it.

The objective is expected tokens a second: (1 + the sum of the drafted nodes' chances) / (the draft model's
seconds + the main model's seconds at that width). round.py maximises it for one round.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from draftline.speculation.model import MAX_WIDTH
from draftline.speculation.planning.costs import Costs
from draftline.speculation.planning.round import Round

_ASSUMED_HITS = np.array([0.71, 0.113, 0.044, 0.015, 0.015, 0.009, 0.005, 0.007, 0.005, 0.004])
"""What `scripts/bench fit` prints for the SmolLM2 pair."""
_ASSUMED_ROWS, _ROWS_REMEMBERED = 6, 40

_LONGEST_CHAIN = 32
_BOLDNESS = 4
"""A pass may be this many times as wide as the widest that has been timed."""

_CHECKING_SHARE = 0.01
"""Of the time, for checking on what is believed to lose: plain decoding, or a paused draft model."""

_FIRST_CREDIT, _MOST_CREDIT, _MOST_DEBT = 0.5, 3.0, 0.3
"""Where drafting gains only a little, a few unlucky rounds must not pause it."""
_FIRST_CURIOSITY, _LEAST_CURIOSITY = 0.15, 0.1


@dataclass(frozen=True)
class Limits:
    """On the tokens of one draft."""

    most: int = MAX_WIDTH - 1
    fewest: int = 0


class Planner:
    """It lives as long as the two models do."""

    def __init__(self, main: Costs | None = None, draft: Costs | None = None) -> None:
        self.main, self.draft = main or Costs(), draft or Costs()
        self.hits = _ASSUMED_HITS.copy()
        """How often the draft model's first, second, ... guess is right."""
        self._rows = float(_ASSUMED_ROWS)
        self._credit = _FIRST_CREDIT
        """The time that the draft model may lose, in plain passes."""
        self._patience = 0.0
        """The time that a probe of it may take, in plain passes."""
        self._curiosity = 0.0 if self.main.measured else _FIRST_CURIOSITY
        """The time that it is worth losing to see what a plain pass costs, in plain passes."""

    def resume(self, hits: Sequence[float]) -> None:
        """Go on from the `hits` of an earlier one. They count half, being from its last few rounds."""
        if len(hits) == len(self.hits):
            self.hits, self._credit = (self.hits + hits) / 2, _MOST_CREDIT

    def record_pass(self, width: int, seconds: float) -> None:
        self.main.record(width, seconds)
        allowance = _CHECKING_SHARE * self.main.of(width) / self.main.of(1)
        self._credit += allowance / 2
        self._patience += allowance
        self._curiosity = (
            0.0 if width == 1 else self._curiosity + allowance / (1 + 3 * (1 in self.main.timed))
        )

    def record_drafting(self, tokens: float, seconds: float) -> None:
        """What the draft model added to a round's expected tokens, and to its time."""
        self._credit = max(min(self._credit + tokens - seconds / self.main.of(1), _MOST_CREDIT), -_MOST_DEBT)
        self._patience = 0.0

    def record_probe(self) -> None:
        self._patience = 0.0

    def record_ranks(self, ranks: Sequence[int | None]) -> None:
        """Where the main model's pick stood among the draft model's guesses, at some nodes."""
        if ranks:
            hits = np.bincount([rank for rank in ranks if rank is not None], minlength=len(self.hits))
            # The rows of one round are alike, so a wide one does not outweigh all before it.
            weight = min(len(ranks), _ROWS_REMEMBERED / 3)
            self._rows = min(self._rows + weight, _ROWS_REMEMBERED)
            self.hits += (hits / len(ranks) - self.hits) * weight / self._rows

    def best_chain(self, limits: Limits) -> tuple[int, float]:
        """The best length for a chain from the draft model, and its tokens a second. 0 pauses that model."""
        longest = min(limits.most, self._widest(limits) - 1, max(_LONGEST_CHAIN, limits.fewest))
        lengths = np.arange(longest + 1 if self._credit > 0 else 1)
        seconds = lengths * self.draft.seconds[1] + self.main.seconds[lengths + 1]
        rates = (self.hits[0] ** lengths).cumsum() / seconds
        rates[1 : limits.fewest] = 0
        return int(rates.argmax()), float(rates.max())

    def should_time_plain(self, tokens_lost: float, rate: float) -> bool:
        """Whether this round should be plain all the same, in case that is cheaper than it seems."""
        return self._curiosity > max(tokens_lost / (rate * self.main.of(1)), _LEAST_CURIOSITY)

    def should_probe(self, missed: int) -> bool:
        """Whether a paused draft model should catch up, and show how well it would have done."""
        return not (self.draft.timed or self.draft.measured) or self._patience * self.main.of(
            1
        ) >= self.draft.of(missed)

    def round(self, limits: Limits, missed: int, typical_rate: float) -> Round:
        """`missed` tokens go through the main model before the root."""
        widths = np.minimum(np.arange(min(limits.most + 1, self._widest(limits))) + 1 + missed, MAX_WIDTH)
        extra = np.maximum(self.main.cheapest_extra()[np.minimum(widths[:-1], MAX_WIDTH - 1)], 0)
        seconds = self.main.seconds[widths]
        seconds[1 : limits.fewest] = np.inf
        return Round(seconds, extra, self.draft.seconds, self.hits, typical_rate)

    def _widest(self, limits: Limits) -> int:
        return min(_BOLDNESS * max(self.main.widest, 4, limits.fewest), MAX_WIDTH)
