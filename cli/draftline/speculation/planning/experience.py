"""All that `auto` has learnt, which serves the next request too."""

from dataclasses import dataclass, field

from draftline.speculation.drafters.phrases import Pool
from draftline.speculation.planning.calibration import Calibration
from draftline.speculation.planning.planner import Planner


def _unread() -> Calibration:
    return Calibration(0.0, {"model": (0, 0, 0, 0), "repeats": (0, 0, 1, 1), "phrases": (0, 0, 1, 1)})


def _read() -> Calibration:
    return Calibration(-2.0, {"model": (4, 0, 1, 0.5), "repeats": (1, 0, 0.3, 1), "phrases": (1, 0, 0.2, 1)})


@dataclass(frozen=True)
class Experience:
    planner: Planner = field(default_factory=Planner)
    pool: Pool = field(default_factory=Pool)
    unread: Calibration = field(default_factory=_unread)
    """For the nodes that the draft model has not read."""
    read: Calibration = field(default_factory=_read)
