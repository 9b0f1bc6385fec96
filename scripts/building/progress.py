"""Shows how far the set-up's tasks are, with only the standard library, as nothing is installed yet."""

import os
import shutil
import sys
import time
from collections.abc import Iterable
from dataclasses import dataclass, field

_LOG_SECONDS = 20  # Between two lines, when standard error is not a terminal.
_ENOUGH_SECONDS = 3  # To say anything about a task's pace.


@dataclass
class Task:
    """The pace counts from the first share reported, as a download may resume and a build must configure."""

    label: str
    _reports: list[tuple[float, float]] = field(default_factory=list)
    """The time and the share done, of the first report and of the latest."""

    def advance(self, share: float, now: float) -> None:
        self._reports = [*self._reports[:1], (now, share)]

    def describe(self, now: float) -> str:
        if not (reports := self._reports):
            return self.label
        (began, first), (latest, share) = reports[0], reports[-1]
        text = f"{self.label} {share:.0%}"
        if latest - began < _ENOUGH_SECONDS or not first < share < 1:
            return text
        left = (1 - share) * (latest - began) / (share - first) - (now - latest)
        return f"{text}, about {_duration(max(left, 5))} left"


class Display:
    """On a terminal, each task has a line that is redrawn. Elsewhere, one line is written now and then."""

    def __init__(self) -> None:
        self._is_terminal = sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._logged, self._drawn = time.monotonic(), ""

    def show(self, tasks: Iterable[Task]) -> None:
        now = time.monotonic()
        lines = [task.describe(now) for task in tasks]
        if self._is_terminal:
            width = shutil.get_terminal_size().columns - 1
            if (text := "".join(f"{line[:width]}\n" for line in lines)) != self._drawn:
                back = "\x1b[A" * self._drawn.count("\n")
                print(f"\r{back}\x1b[J{text}", end="", file=sys.stderr, flush=True)
                self._drawn = text
        elif lines and now - self._logged >= _LOG_SECONDS:
            self._logged = now
            print("; ".join(lines), file=sys.stderr, flush=True)

    def clear(self) -> None:
        self.show([])


def _duration(seconds: float) -> str:
    return f"{round(seconds / 5) * 5} s" if seconds < 100 else f"{seconds / 60:.0f} min"
