"""What a pass of one model costs at each width, learnt from the passes that it makes anyway.

A Kalman filter follows the logarithm of the seconds at a few dozen widths. Its covariance says how a pass of
one width bears on the others: the machine and the context slow them all alike, the curve may be flatter or
steeper than assumed, neighbours are similar, and any one width may be odd.

It starts from the shape of a curve that was measured on this machine, or else from a straight line.
The variances below are judgements of how far real curves differ, not fits.
"""

import math
from bisect import bisect_right
from collections.abc import Mapping
from statistics import median  # NumPy's imports its masked arrays, which delays the first token by 30 ms.

import numpy as np
from numpy.typing import NDArray

from draftline.decoding.model import MAX_WIDTH

_KNOTS = np.array([*range(1, 17), 20, 24, 28, 32, 40, 48, 64, 80, 96, 128, 160, 192, MAX_WIDTH])
_WIDTHS = np.arange(MAX_WIDTH + 1)
_BETWEEN = np.array([np.interp(_WIDTHS, _KNOTS, knot) for knot in np.eye(len(_KNOTS))]).T
_TO_WIDER = np.where(_WIDTHS[:, None] < _KNOTS, _KNOTS - _WIDTHS[:, None], np.nan)[:-1]

GENTLE, STEEP = 0.05, 0.3
"""The share that each further token adds to a pass: on our kernels or a GPU, and on llama.cpp's CPU ones."""

_ASSUMED = np.log1p((_KNOTS - 1) * GENTLE)
_OCTAVES = np.log2(_KNOTS)
_SHAPE_COVARIANCE = (
    0.6**2 * np.outer(_ASSUMED, _ASSUMED)
    + 0.1**2 * np.outer(_OCTAVES, _OCTAVES)
    + 0.1**2 * np.minimum.outer(_OCTAVES, _OCTAVES)
    + np.diag(np.where(_KNOTS == 1, 0.2, 0.05) ** 2)
)
_PROCESS_NOISE = 0.04**2 + _SHAPE_COVARIANCE / 1500
"""How much may change from one pass to the next."""
_NOISE, _PROMPT_NOISE = 0.12, 0.25

_LEVEL_VARIANCE, _UNKNOWN = 0.3**2, 100.0

_SURPRISE, _CHANGE_OF_PACE = math.log(1.6), math.log(1.2)
_RELIEF = math.log(2)
"""A pass that is this much faster than its width has been shows that the machine was busy until now."""
_CONFIRMATIONS = 4
"""Of the timings that only confirm the estimate, one in this many is used."""
_ROUGHNESS = 0.1
"""The share of the squared error at a new width that is added to the variance of every other width."""
_OPTIMISM = 0.2
"""Standard deviations by which an unsure cost is understated, so that it is tried some day."""


class CostModel:
    """Costs are in plain passes, which are the main model's passes of one token.

    So a machine that slows down changes none of them. The main model's has no `step`: it is timed in seconds,
    and gives the unit. A draft model's is timed in that unit, and expects one token to cost `step`.
    """

    _covariance: NDArray[np.float64]
    _prompt: tuple[int, float] | None
    _last: int
    _extra: list[float] | None

    def __init__(
        self, slope: float = GENTLE, shape: Mapping[int, float] | None = None, step: float | None = None
    ) -> None:
        """`shape` maps widths, including 1, to costs in any unit. Without it, each token adds `slope`."""
        self._shape, self._step = dict(shape or {}), step
        curve = _at_knots(self._shape or {1: 1.0}, slope)
        self._start = np.log(curve / curve[0] * (step or 1))
        self.restarts = 0
        """How often it has dropped all that it had learnt."""
        self.was_surprised = False
        """Whether any timing was far from its estimate."""
        self._start_afresh()

    @property
    def widest(self) -> int:
        return max([*self.timed, *self._shape, self._prompt[0] if self._prompt else 0])

    @property
    def plain_seconds(self) -> float | None:
        """For the main model: the seconds of a plain pass, once any pass has been timed."""
        return self._unit if self.timed or self._prompt else None

    def record_prompt(self, tokens: int, seconds: float) -> None:
        """Takes a first rough estimate from a pass that read a prompt, if nothing else is known yet."""
        if not self.widest:
            width = min(tokens, MAX_WIDTH)
            self._prompt = width, seconds * width / tokens
            self._update(*self._prompt, _PROMPT_NOISE)

    def record(self, width: int, time: float) -> None:
        if width > MAX_WIDTH:
            return
        has_level = self._step or self.plain_seconds
        surprise = _log(time) - float(_BETWEEN[width] @ self._logs) if has_level else 0.0
        self.was_surprised |= bool(self.timed) and abs(surprise) > _SURPRISE
        if self.timed:
            was_slowed = -surprise > (_RELIEF if width in self.timed else 2 * _RELIEF)
        else:  # If the prompt was slower than narrow passes would be, it was paging weights in.
            was_slowed = bool(self._prompt and self._prompt[1] > time * max(self._prompt[0] / width, 1))
        if was_slowed:
            self._start_afresh()
            self._covariance, self.restarts, surprise = self._covariance + _UNKNOWN, self.restarts + 1, 0.0
        if not self._is_believed(width, time, surprise):
            return
        if self._shape and abs(surprise) > _CHANGE_OF_PACE:
            # The shape is known, so it is the machine that has changed, and for every width alike.
            self._covariance = self._covariance + surprise**2
        elif abs(surprise) > _SURPRISE and self.timed:
            # Either the machine has changed its pace, or the curve is rough, and not only here.
            rough = np.diag(_BETWEEN[width] + _ROUGHNESS)
            self._covariance = self._covariance + surprise**2 * (1.0 if width in self.timed else rough)
        elif width in self.timed and abs(surprise) < _NOISE:
            self._confirmed += 1
            if self._confirmed % _CONFIRMATIONS:
                return
        self.timed.add(width)
        self._update(width, time, _NOISE)

    def of(self, width: int) -> float:
        return self._costs[width] if width <= MAX_WIDTH else self._costs[-1] * width / MAX_WIDTH

    def of_each(self, widths: range) -> list[float]:
        costs = self._costs[widths.start : widths.stop : widths.step]
        return costs + [self.of(width) for width in widths[len(costs) :]]

    def widest_within(self, cost: float) -> int:
        """Returns about how many tokens can be read for that cost."""
        if cost >= self._costs[-1]:
            return int(MAX_WIDTH * cost / self._costs[-1])
        return max(bisect_right(self._costs, cost) - 1, 0)

    def cheapest_extra(self, width: int, count: int) -> list[float]:
        """Returns, for `count` widths from `width` on, the lowest cost per token of going to a wider pass."""
        if self._extra is None:
            slopes = (self._array[_KNOTS] - self._array[:-1, None]) / _TO_WIDER
            self._extra = np.maximum(np.fmin.reduce(slopes, axis=1), 0).tolist()
        known = self._extra[width : width + count]
        return known + self._extra[-1:] * (count - len(known))

    def _is_believed(self, width: int, time: float, surprise: float) -> bool:
        """Another program may have stalled a slow pass, so that is believed only if it happens again."""
        last, self._last = self._last, width
        # A first pass that took no longer than the prompt shows a flat curve, not a stall.
        flat = not self.timed and self._prompt and time < self._prompt[1] * (1 + _PROMPT_NOISE)
        if surprise <= _SURPRISE or flat:
            self._suspects.discard(width)
            return True
        again = width in self._suspects or last in self._suspects
        self._suspects.add(width)
        return again

    def _start_afresh(self) -> None:
        self.timed: set[int] = set()
        """The widths whose timings have been accepted. Passes that read prompts do not count."""
        self._prompt = None
        self._suspects: set[int] = set()
        self._last = self._confirmed = 0
        self._logs = self._start
        level = _LEVEL_VARIANCE if self._step else _UNKNOWN
        self._covariance = _SHAPE_COVARIANCE / (4 if self._shape else 1) + level
        self._estimate(self._logs)

    def _update(self, width: int, time: float, noise: float) -> None:
        at, covariance = _BETWEEN[width], self._covariance + _PROCESS_NOISE
        shared = covariance @ at
        gain = shared / (shared @ at + noise**2)
        self._logs = self._logs + gain * (_log(time) - at @ self._logs)
        self._covariance = covariance = covariance - gain[:, None] * shared

        shared = covariance @ at
        unsure = np.sqrt(np.maximum(covariance.diagonal() - 2 * shared + shared @ at, 0))
        self._estimate(self._logs - _OPTIMISM * unsure)

    def _estimate(self, logs: NDArray[np.float64]) -> None:
        self._unit = 1.0 if self._step else math.exp(logs[0])
        self._array = _BETWEEN @ (np.exp(logs) / self._unit)
        self._costs: list[float] = self._array.tolist()
        self._extra = None


def roofline(measured: Mapping[int, float]) -> dict[int, float]:
    """Fits a roofline to the timings: flat while memory sets the pace, and linear once arithmetic does.

    draftline's kernels have that shape. Noisy timings do not, and a width that seems slow by chance would
    never be tried again.
    """
    if len(measured) < 3:
        return dict(measured)
    widths, seconds = np.array(sorted(measured.items())).T
    fits = [np.full(len(widths), median(seconds))]
    for knee in np.geomspace(0.5, widths[-1], 24):
        terms = np.stack([np.ones(len(widths)), (knee**4 + widths**4) ** 0.25], axis=1)
        fixed, each = np.linalg.lstsq(terms / seconds[:, None], np.ones(len(widths)))[0]
        if each > 0:
            fits.append(terms @ (fixed, each) if fixed > 0 else terms[:, 1] * median(seconds / terms[:, 1]))
    best = min(fits, key=lambda fit: np.square(np.log(fit / seconds)).sum())
    return dict(zip(sorted(measured), best.tolist(), strict=True))


def _log(seconds: float) -> float:
    return math.log(max(seconds, 1e-7))


def _at_knots(measured: Mapping[int, float], slope: float) -> NDArray[np.float64]:
    """Interpolates the measured seconds at each knot.

    Past the widest measurement, the curve keeps the slope of its wider half, or `slope` if it is too short.
    """
    widths, seconds = np.array(sorted(measured.items())).T
    halfway = widths[-1] / 2
    rise = (
        (seconds[-1] - np.interp(halfway, widths, seconds)) / halfway if halfway >= 2 else slope * seconds[0]
    )
    return np.asarray(np.interp(_KNOTS, widths, seconds) + max(rise, 0) * np.maximum(_KNOTS - widths[-1], 0))
