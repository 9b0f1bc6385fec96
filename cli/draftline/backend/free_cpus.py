"""How many CPUs other programs leave free, from the times that Linux keeps for each."""

import math
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

# Linux counts in hundredths of a second, so a shorter look would be too coarse.
_SHORTEST_LOOK = 0.25
# Other programs may take this much of a CPU before it counts as theirs. A desktop at rest takes less.
_TOLERATED = 0.4


class Sample(NamedTuple):
    at: float
    cpus: int
    others: float
    """CPU seconds that other programs have had on those, since some fixed time."""


def sample(stat: Path = Path("/proc/stat")) -> Sample | None:
    """None where the system does not tell."""
    try:
        allowed = {f"cpu{number}" for number in os.sched_getaffinity(0)}
        rows = [row for line in stat.read_text().splitlines() if (row := line.split()) and row[0] in allowed]
        # User and system time. Programs that were started with `nice` give way, so theirs is left out.
        busy = sum(int(row[1]) + int(row[3]) for row in rows) / os.sysconf("SC_CLK_TCK")
    except (AttributeError, OSError, ValueError, IndexError):
        return None
    own = os.times()
    ours = (own.system + own.children_system) + (0 if os.nice(0) > 0 else own.user + own.children_user)
    return Sample(time.monotonic(), len(rows), busy - ours) if busy else None


class FreeCpus:
    """One serves both models. It looks from when it is made, so that the first pass already knows."""

    def __init__(
        self, take_sample: Callable[[], Sample | None] = sample, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._take_sample, self._clock = take_sample, clock
        self._last = take_sample()
        self._count: int | None = None

    def count(self) -> int | None:
        """At least 1, or None if that is not known."""
        last = self._last
        if last and self._clock() - last.at >= _SHORTEST_LOOK and (now := self._take_sample()):
            taken = (now.others - last.others) / (now.at - last.at)
            self._last, self._count = now, max(now.cpus - max(math.ceil(taken - _TOLERATED), 0), 1)
        return self._count
