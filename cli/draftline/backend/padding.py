"""Chooses the width to which a pass on a GPU is padded.

llama.cpp reuses a pass's graph, and CUDA its recording, only if the next pass has the same shape. Drafts
differ from round to round, so they are padded to one width. That wastes time where a pass is not flat in its
width, so both ways are timed, and the faster is used.
"""

from bisect import bisect_right

WIDTHS = (4, 8, 16, 24, 32, 48, 64)
_STEADY = 8
"""After this many equal passes, the next is expected to be the same, and so needs no padding."""
_PATIENCE = 32
"""After this many passes that a narrower width would have held, that width is taken."""
_WARM_UP = 2
"""CUDA records a graph when it has run twice, so earlier passes of a width are not timed."""
_FORGOTTEN_AFTER = 500
"""The way that lost is not timed again, so after this many passes both get a new trial."""
_MEMORY, _NOISE = 0.7, 1.03


class Padding:
    def __init__(self) -> None:
        self._last: tuple[int, ...] = ()
        self._equal = self._spare = self._runs = self._held = self._widest_spare = self._timed = 0
        self._padded: dict[int, float] = {}
        self._plain: dict[int, float] = {}
        """The seconds of a pass for each width. A plain pass includes building its graph."""

    def choose(self, width: int, sequences: int, outputs: int) -> int:
        """Returns the width to pad to, which is more than `width` and `sequences`, or else 0."""
        shape = width, sequences, outputs
        self._equal, self._last = self._equal + 1 if shape == self._last else 0, shape
        at = bisect_right(WIDTHS, max(width, sequences))
        if self._equal >= _STEADY or at == len(WIDTHS):
            return 0
        self._hold(WIDTHS[at])
        if self._held not in self._padded:
            return self._held
        # No plain pass is faster than a narrower one, so on a flat GPU one trial settles the matter.
        known = max((one for one in self._plain if one <= width), default=0)
        return self._held if self._padded[self._held] <= _NOISE * self._plain.get(known, 0) else 0

    def record(self, width: int, padded_to: int, seconds: float) -> None:
        self._runs = self._runs + 1 if padded_to else 0
        is_typical = self._runs > _WARM_UP if padded_to else not self._equal
        if not is_typical:
            return
        times, key = (self._padded, padded_to) if padded_to else (self._plain, width)
        # A slow pass may have been stalled, and a fast one cannot have been lucky.
        times[key] = min(seconds, _MEMORY * times.get(key, seconds) + (1 - _MEMORY) * seconds)
        self._timed += 1
        if not self._timed % _FORGOTTEN_AFTER:
            self._padded, self._plain = {}, {}

    def _hold(self, needed: int) -> None:
        if needed < self._held:
            self._spare, self._widest_spare = self._spare + 1, max(self._widest_spare, needed)
            if self._spare < _PATIENCE:
                return
            needed = self._widest_spare
        if needed != self._held:
            self._held, self._runs = needed, 0
        self._spare = self._widest_spare = 0
