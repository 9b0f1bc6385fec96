"""What a pass of one model costs at each width, learnt from the passes that it makes anyway.

A Kalman filter follows the logarithm of the seconds at a few dozen widths. Its covariance says how a pass of
one width bears on the others: the machine and the context slow them all alike, the curve may be flatter or
steeper than assumed, neighbours are similar, and any one width may be odd.

It starts from a curve that was measured on this machine, if there is one, and otherwise from a straight line.
The variances below are judgements of how far real curves differ, not fits.
"""

import math
from collections.abc import Mapping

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

_MEASURED_COVARIANCE = _SHAPE_COVARIANCE / 4 + 0.3**2
"""The covariance of a measured curve: its shape is nearly right, but the machine may be busier now."""

_SURPRISE, _CHANGE_OF_PACE = math.log(1.6), math.log(1.2)
_ROUGHNESS = 0.1
"""The share of the squared error at a new width that is added to the variance of every other width."""
_OPTIMISM = 0.2
"""Standard deviations by which an unsure cost is understated, so that it is tried some day."""


class CostModel:
    _covariance: NDArray[np.float64]

    def __init__(self, slope: float = GENTLE, measured: Mapping[int, float] | None = None) -> None:
        """`measured` maps widths, including 1, to seconds. Without it, each token adds `slope`."""
        self._slope = slope
        self.measured = dict(measured or {})
        self.seconds: NDArray[np.float64] = np.ones(MAX_WIDTH + 1)
        """The estimated seconds of a pass, indexed by width."""
        self.timed: set[int] = set()
        """The widths whose timings have been accepted. Passes that read prompts do not count."""
        self._prompt: tuple[int, float] | None = None
        self._suspects: set[int] = set()
        self._last = 0
        self._start_afresh()
        if self.measured:
            self._logs, self._covariance = np.log(_at_knots(self.measured, slope)), _MEASURED_COVARIANCE
            self.seconds = _BETWEEN @ np.exp(self._logs)

    @property
    def widest(self) -> int:
        return max([*self.timed, *self.measured, self._prompt[0] if self._prompt else 0])

    def curve(self) -> dict[int, float]:
        """Returns the estimated seconds up to the widest known width, to be passed on as `measured`."""
        known = max([*self.timed, *self.measured, 0])
        return {
            int(knot): math.exp(log) for knot, log in zip(_KNOTS, self._logs, strict=True) if knot <= known
        }

    def record_prompt(self, tokens: int, seconds: float) -> None:
        """Takes a first rough estimate from a pass that read a prompt, if nothing else is known yet."""
        if not self.widest:
            width = min(tokens, MAX_WIDTH)
            self._prompt = width, seconds * width / tokens
            self._update(*self._prompt, _PROMPT_NOISE)

    def record(self, width: int, seconds: float) -> None:
        if width > MAX_WIDTH:
            return
        if not self.timed and self._prompt and self._prompt[1] > seconds * max(self._prompt[0] / width, 1):
            self._prompt = None  # It was slower than narrow passes would be, so it was paging weights in.
            self._start_afresh()
        last, self._last = self._last, width
        surprise = _log(seconds) - _BETWEEN[width] @ self._logs if self.widest else 0.0
        # A first pass that took no longer than the prompt shows a flat curve, not a stall.
        flat = not self.timed and self._prompt and seconds < self._prompt[1] * (1 + _PROMPT_NOISE)
        if surprise <= _SURPRISE or flat:
            self._suspects.discard(width)
        else:
            # Another program may have stalled it. Believe it only if it happens again.
            again = width in self._suspects or last in self._suspects
            self._suspects.add(width)
            if not again:
                return
        if self.measured and abs(surprise) > _CHANGE_OF_PACE:
            # The shape is known, so it is the machine that has changed, and for every width alike.
            self._covariance = self._covariance + surprise**2
        elif abs(surprise) > _SURPRISE and self.timed:
            # Either the machine has changed its pace, or the curve is rough, and not only here.
            rough = np.diag(_BETWEEN[width] + _ROUGHNESS)
            self._covariance = self._covariance + surprise**2 * (1.0 if width in self.timed else rough)
        self.timed.add(width)
        self._update(width, seconds, _NOISE)

    def of(self, width: int) -> float:
        return float(self.seconds[min(width, MAX_WIDTH)] * max(width / MAX_WIDTH, 1))

    def of_each(self, widths: NDArray[np.intp]) -> NDArray[np.float64]:
        return self.seconds[np.minimum(widths, MAX_WIDTH)] * np.maximum(widths / MAX_WIDTH, 1)

    def cheapest_extra(self) -> NDArray[np.float64]:
        """Returns, for each width, the lowest cost per added token of going to any wider pass."""
        return np.asarray(
            np.fmin.reduce((self.seconds[_KNOTS] - self.seconds[:-1, None]) / _TO_WIDER, axis=1)
        )

    def _start_afresh(self) -> None:
        self._logs, self._covariance = np.log1p((_KNOTS - 1) * self._slope), _SHAPE_COVARIANCE + 100.0

    def _update(self, width: int, seconds: float, noise: float) -> None:
        at, covariance = _BETWEEN[width], self._covariance + _PROCESS_NOISE
        shared = covariance @ at
        gain = shared / (shared @ at + noise**2)
        self._logs += gain * (_log(seconds) - at @ self._logs)
        self._covariance = covariance = covariance - np.outer(gain, shared)

        shared = covariance @ at
        unsure = np.sqrt(np.maximum(covariance.diagonal() - 2 * shared + shared @ at, 0))
        self.seconds = _BETWEEN @ np.exp(self._logs - _OPTIMISM * unsure)
        self.seconds[0] = self.seconds[1]


def roofline(measured: Mapping[int, float]) -> dict[int, float]:
    """Fits a roofline to the timings: flat while memory sets the pace, and linear once arithmetic does.

    draftline's kernels have that shape. Noisy timings do not, and a width that seems slow by chance would
    never be tried again.
    """
    if len(measured) < 3:
        return dict(measured)
    widths, seconds = np.array(sorted(measured.items())).T
    fits = [np.full(len(widths), np.median(seconds))]
    for knee in np.geomspace(0.5, widths[-1], 24):
        terms = np.stack([np.ones(len(widths)), (knee**4 + widths**4) ** 0.25], axis=1)
        fixed, each = np.linalg.lstsq(terms / seconds[:, None], np.ones(len(widths)))[0]
        if each > 0:
            fits.append(
                terms @ (fixed, each) if fixed > 0 else terms[:, 1] * np.median(seconds / terms[:, 1])
            )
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
