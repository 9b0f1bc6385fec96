"""All that `auto` has learnt, which serves the next request too."""

from dataclasses import dataclass, field

from draftline.speculation.drafters.phrases import Pool
from draftline.speculation.planning.calibration import Calibration
from draftline.speculation.planning.planner import Planner


# The starting weights were fitted by maximum likelihood on the SmolLM2 pair, over twenty prompts of our own,
# greedy and at temperature 0.8. Another pair moves them within a few rounds.
def _unread() -> Calibration:
    return Calibration(
        -0.9, {"model": (0, 0, 0, 0), "repeats": (1.0, -0.7, 0.7, 1.3), "phrases": (0.6, 0.3, 0.5, 0.2)}
    )


def _read() -> Calibration:
    return Calibration(
        -2.2, {"model": (4.6, 0, 0.9, 0.3), "repeats": (0, -0.5, 0.1, 0.8), "phrases": (0.7, 0.9, 0.15, 0)}
    )


@dataclass(frozen=True)
class Experience:
    planner: Planner = field(default_factory=Planner)
    pool: Pool = field(default_factory=Pool)
    unread: Calibration = field(default_factory=_unread)
    """For the nodes that the draft model has not read."""
    read: Calibration = field(default_factory=_read)
