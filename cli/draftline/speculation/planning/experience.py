"""All that `auto` has learnt, and the part of it that outlasts the process."""

from dataclasses import dataclass, field
from typing import Self

from draftline.speculation.drafters.phrases import Pool
from draftline.speculation.planning.calibration import Calibration
from draftline.speculation.planning.costs import GENTLE, Costs
from draftline.speculation.planning.planner import Planner


# The starting weights are what `scripts/bench fit` prints for the SmolLM2 pair. Another pair moves them
# within a few rounds.
def _unread() -> Calibration:
    return Calibration(
        -0.69,
        {"model": (0, 0, 0, 0), "repeats": (0.86, -0.46, 0.79, 1.12), "phrases": (0.51, 0.41, 0.44, -0.06)},
    )


def _read() -> Calibration:
    weights = {
        "model": (3.64, -0.11, 0.91, 0.59),
        "repeats": (0.3, -0.2, 0.4, 0.64),
        "phrases": (0.84, 0.83, 0.12, 0.15),
    }
    return Calibration(-1.82, weights, doubted="model")


@dataclass(frozen=True)
class Knowledge:
    """What is known of a pair on this machine before a request. Any part may be empty."""

    main_seconds: dict[int, float] = field(default_factory=dict)
    draft_seconds: dict[int, float] = field(default_factory=dict)
    """Of a pass, by width."""
    hits: list[float] = field(default_factory=list)
    unread: list[float] = field(default_factory=list)
    read: list[float] = field(default_factory=list)
    """The weights of the two calibrations."""


@dataclass(frozen=True)
class Experience:
    planner: Planner = field(default_factory=Planner)
    pool: Pool = field(default_factory=Pool)
    unread: Calibration = field(default_factory=_unread)
    """For the nodes that the draft model has not read."""
    read: Calibration = field(default_factory=_read)

    @classmethod
    def starting_from(cls, known: Knowledge, slope: float = GENTLE) -> Self:
        """`slope` is assumed for costs that are not known."""
        started = cls(Planner(Costs(slope, known.main_seconds), Costs(slope, known.draft_seconds)))
        started.planner.resume(known.hits)
        started.unread.resume(known.unread)
        started.read.resume(known.read)
        return started

    def knowledge(self) -> Knowledge:
        """No text is in it."""
        planner = self.planner
        curves = planner.main.curve(), planner.draft.curve()
        return Knowledge(*curves, planner.hits.tolist(), self.unread.weights, self.read.weights)
