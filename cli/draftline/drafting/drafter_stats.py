"""A model drafter's record: what its passes cost, how often it is right, and whether to pause it."""

from collections.abc import Mapping, Sequence

from draftline.drafting.cost_model import CostModel

_PRIOR_ACCEPTANCE = (0.71, 0.113, 0.044, 0.015, 0.015, 0.009, 0.005, 0.007, 0.005, 0.004)
"""How often each rank of guess is right, as `scripts/bench fit` prints it for the SmolLM2 pair."""
_PRIOR_ROWS, _ROWS_REMEMBERED = 6, 40

_FIRST_MARGIN, _MOST_MARGIN, _LEAST_MARGIN = 0.5, 3.0, -0.3
"""Saved time builds up a margin, so that a few unlucky rounds do not pause a drafter that gains."""
_MOST_OVERRUN = 3
_MOST_PROBE_DEBT = 3.0
"""A probe may have been stalled, so it puts off the next as if it had overrun by no more than this."""


class DrafterStats:
    """All times are in plain passes: see `CostModel`."""

    def __init__(self, slope: float, shape: Mapping[int, float], step: float) -> None:
        self._priors = slope, shape, step
        self._expected = CostModel(*self._priors)
        self.acceptance = list(_PRIOR_ACCEPTANCE)
        """How often its first, second, ... guess is right."""
        self.reach = 1
        """How many tokens ahead one pass lets the drafter guess: see `Source.reach`."""
        self._rows, self._probe_budget = float(_PRIOR_ROWS), 0.0
        self.start_again()

    def start_again(self) -> None:
        """Drops its timings and any pause, and lets the next few guesses outweigh the earlier ones."""
        self.costs = CostModel(*self._priors)
        self._margin = _FIRST_MARGIN
        """The time that the drafter may still lose before it is paused."""
        self._rows, self._probe_budget = _PRIOR_ROWS, max(self._probe_budget, 0.0)

    @property
    def is_paused(self) -> bool:
        return self._margin <= 0

    def best_chain(
        self, passes: Sequence[float], trust: float, sure: float = 1, jobs: int = 1
    ) -> tuple[int, float]:
        """Returns the best chain length for each of `jobs` jobs, and its tokens for each unit of time.

        `passes` has the main model's cost for each length from 0, and `sure` the tokens that it gives with no
        drafts. The formula is that of Leviathan et al. (arXiv 2211.17192).
        """
        step, best, tokens, chance = self.costs.of(jobs), (0, sure / passes[0]), sure, trust
        for length in range(1, len(passes)):
            chance *= self.acceptance[0]
            tokens += jobs * chance
            if (rate := tokens / (passes[length] - (-length // self.reach) * step)) > best[1]:
                best = length, rate
        return best

    def figures(self, main: CostModel) -> str:
        """Returns what decides whether the drafter pays, for the user."""
        return (
            f"{self.acceptance[0]:.0%} of its guesses are right, and each adds {self.costs.of(1):.0%} "
            f"to a pass to make and {max(main.of(2) - 1, 0):.0%} to check"
        )

    def tokens_each(self) -> float:
        """Returns the tokens expected from a pass for each right first guess. It is 1 if `reach` is 1."""
        return sum(self.acceptance[0] ** depth for depth in range(self.reach))

    def allow(self, time: float) -> None:
        """Grants the drafter some exploration time, which goes towards probing it and resuming it."""
        self._margin += time / 2
        self._probe_budget += time

    def record_gain(self, time: float) -> None:
        """Records the time that the drafter's passes are expected to save in a round. It may be negative."""
        self._margin = max(min(self._margin + time, _MOST_MARGIN), _LEAST_MARGIN)
        self._probe_budget = 0.0

    def should_probe(self, unread: int) -> bool:
        """Returns whether it is time to test an unused drafter, which must first read that many tokens.

        Its timings may be what is wrong, so they count only up to a multiple of what its size suggests.
        """
        return self._probe_budget >= min(self.costs.of(unread), _MOST_OVERRUN * self._expected.of(unread))

    @property
    def longest_probe(self) -> int:
        """How many tokens a probe may read. It may overrun its budget, to keep the text that it has read."""
        return self.costs.widest_within(2 * self._probe_budget)

    def record_probe(self, time: float) -> None:
        self._probe_budget = min(max(self._probe_budget - time, -_MOST_PROBE_DEBT), 0.0)

    def record_ranks(self, ranks: Sequence[int | None]) -> None:
        """Records the rank of the main model's pick among the guesses at some nodes. None means a miss."""
        if ranks:
            # The rows of one round are alike, so a wide one does not outweigh all before it.
            weight = min(len(ranks), _ROWS_REMEMBERED / 3)
            self._rows = min(self._rows + weight, _ROWS_REMEMBERED)
            self.acceptance = [
                share + (ranks.count(rank) / len(ranks) - share) * weight / self._rows
                for rank, share in enumerate(self.acceptance)
            ]
