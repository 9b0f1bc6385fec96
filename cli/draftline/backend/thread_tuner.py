"""Chooses how many threads one model uses, pass by pass, when `--threads` does not say.

ggml's threads wait for each other hundreds of times a pass, so a thread that has no core stalls all of them.
The tuner never uses more than other programs leave free. Within that, it now and then tries a pass on one
thread fewer or one more, which finds slow cores, and models too small to share out.
"""

from collections.abc import Callable
from dataclasses import dataclass

# A trial wins if its pass takes less than this share of the usual time, this many times in a row.
_BETTER, _WINS = 0.93, 3
# After a lost trial, the next waits for `_PATIENCE` times the time that was lost, within these bounds in
# seconds.
_PATIENCE, _LEAST_WAIT, _MOST_WAIT = 300, 3.0, 30.0
# A pass has stalled if it took over `_STALL` times the usual time, while its threads ran for less than
# `_STARVED` of it.
_STALL, _STARVED = 2.5, 0.8
_WIDEST_COMPARED = 32


@dataclass
class _Trial:
    count: int
    wins: int = 0


class ThreadTuner:
    """Chooses a thread count for each pass. `free` returns the CPUs that other programs leave, if known.

    It starts with `first` threads, or else `most`. If `explores` is false, it uses fewer only while the
    machine is busy.
    """

    def __init__(
        self, most: int, free: Callable[[], int | None], *, first: int = 0, explores: bool = True
    ) -> None:
        self._most, self._free, self._explores = most, free, explores
        self._best = self._first = first or most
        self._usual: dict[int, float] = {}
        """The usual seconds of a pass on `_usual_count` threads, by width."""
        self._usual_count = self._used = self._limit = self._first
        self._trial: _Trial | None = None
        self._downwards = False
        self._wait = _LEAST_WAIT

    def choose(self, width: int) -> int:
        """Returns the number of threads for the next pass."""
        self._limit = min(self._free() or self._most, self._most)
        settled = min(self._best, self._limit)
        if settled != self._usual_count:
            self._usual, self._usual_count, self._trial = {}, settled, None
        if self._trial and self._trial.count > self._limit:
            self._trial = None
        if not self._trial and self._wait <= 0:
            self._trial = self._next_trial(settled)
        self._used = self._trial.count if self._trial and width in self._usual else settled
        return self._used

    def record(self, width: int, seconds: float, cpu_seconds: float) -> None:
        """Records the time of the pass after the last `choose`. `cpu_seconds` is summed over its threads."""
        usual = self._usual.get(width)
        if self._trial and usual and self._used == self._trial.count:
            self._judge(self._trial, seconds, usual)
            return
        self._wait -= seconds
        running = cpu_seconds / seconds if seconds else self._used
        stalled = running < _STARVED * self._used and seconds > _STALL * self._expected(width)
        if stalled and self._free() is None:
            self._best, self._wait, self._downwards = max(round(running), 1), _LEAST_WAIT, True
        elif not stalled and width <= _WIDEST_COMPARED:
            # The lower of the two counts for more, as noise only ever adds time.
            self._usual[width] = seconds if usual is None else min(seconds, (3 * usual + seconds) / 4)

    def _expected(self, width: int) -> float:
        """Returns the most that a pass should take. Without timings it is 0, so idle threads mean a stall."""
        return min((seconds * max(width / known, 1) for known, seconds in self._usual.items()), default=0.0)

    def _next_trial(self, settled: int) -> _Trial | None:
        can_fall, can_rise = self._explores and settled > 1, settled < self._limit
        self._downwards = can_fall and not (can_rise and self._downwards)
        if not (can_fall or can_rise):
            return None
        # On many cores, one more or fewer would be lost in the noise.
        step = max(settled // 4, 1)
        return _Trial(settled - step if self._downwards else min(settled + step, self._limit))

    def _judge(self, trial: _Trial, seconds: float, usual: float) -> None:
        # Going back up towards the default need only be no slower, as prompts gain from that in any case.
        is_return = not self._downwards and trial.count <= self._first
        trial.wins = trial.wins + 1 if seconds < usual * (1.03 if is_return else _BETTER) else 0
        if not trial.wins:
            self._trial, self._wait = None, min(max(_PATIENCE * (seconds - usual), _LEAST_WAIT), _MOST_WAIT)
        elif trial.wins == _WINS:
            # The next trial comes at once, and goes the same way.
            self._trial, self._best, self._downwards = None, trial.count, not self._downwards
