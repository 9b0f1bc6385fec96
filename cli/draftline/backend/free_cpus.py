"""Counts the CPUs that other programs leave free, from the times that the system keeps for each."""

import math
import os
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

# The system counts in hundredths of a second, so a shorter interval would be too coarse.
_SHORTEST_LOOK = 0.25
# Other programs may take this much of a CPU before it counts as theirs. A desktop at rest takes less.
_TOLERATED = 0.4


class Sample(NamedTuple):
    at: float
    cpus: int
    others: float
    """The CPU seconds that other programs have used on our CPUs, since some fixed time."""


def sample(stat: Path = Path("/proc/stat")) -> Sample | None:
    """Reads the CPU times so far, or returns None if the system does not report them."""
    try:
        cpus, busy = _on_linux(stat) if sys.platform == "linux" else _elsewhere()
    except (OSError, ValueError, IndexError):
        return None
    own = os.times()
    ours = (own.system + own.children_system) + (0 if os.nice(0) > 0 else own.user + own.children_user)
    return Sample(time.monotonic(), cpus, busy - ours) if busy else None


def _on_linux(stat: Path) -> tuple[int, float]:
    """Returns how many CPUs we may use, and their user and system seconds.

    Programs that were started with `nice` give way, so their time is left out.
    """
    allowed = {f"cpu{number}" for number in os.sched_getaffinity(0)}
    rows = [row for line in stat.read_text().splitlines() if (row := line.split()) and row[0] in allowed]
    return len(rows), sum(int(row[1]) + int(row[3]) for row in rows) / os.sysconf("SC_CLK_TCK")


def _elsewhere() -> tuple[int, float]:
    import psutil

    rows = psutil.cpu_times(percpu=True)
    return len(rows), sum(row.user + row.system for row in rows)


class FreeCpus:
    """Counts free CPUs for both models. It samples as soon as it is made, so the first pass has a count."""

    def __init__(
        self, take_sample: Callable[[], Sample | None] = sample, clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._take_sample, self._clock = take_sample, clock
        self._last = take_sample()
        self._count: int | None = None

    def count(self) -> int | None:
        """Returns the number of free CPUs, which is at least 1, or None if it is not known."""
        last = self._last
        if last and self._clock() - last.at >= _SHORTEST_LOOK and (now := self._take_sample()):
            taken = (now.others - last.others) / (now.at - last.at)
            self._last, self._count = now, max(now.cpus - max(math.ceil(taken - _TOLERATED), 0), 1)
        return self._count
