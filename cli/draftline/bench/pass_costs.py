"""Times the main model's pass by width and by threads, and predicts from that what drafting gains."""

import os
import statistics
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeVar

import numpy as np

from draftline.backend.context import Context
from draftline.backend.gpu_context import GpuContext
from draftline.backend.threads import default_threads, most_threads
from draftline.decoding.model import Read
from draftline.placement.loading import Loader
from draftline.placement.pair import Pair
from draftline.reporting import Reporter
from draftline.settings.schema import Settings

WIDTHS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
THREAD_WIDTHS = (1, 8)
_CONTEXT, _TURNS = 64, 7
_WIDTH_SECONDS, _THREAD_SECONDS = 75, 45
_ACCEPTANCES = (0.5, 0.6, 0.7, 0.8, 0.9)

_Key = TypeVar("_Key")


@dataclass(frozen=True)
class Costs:
    """Each time is the median of a few passes, in seconds. What there was no time for is left out."""

    threads: int
    kernels: bool
    by_width: dict[int, float]
    after_another_width: dict[int, float]
    """On a GPU only: the first pass of a width, for which llama.cpp builds a new graph."""
    by_threads: dict[int, dict[int, float]]
    """For each count of threads, the time at each of `THREAD_WIDTHS`. Empty if the CPU has no layers."""


@dataclass(frozen=True)
class Prediction:
    acceptance: float
    draft_length: int
    speed_up: float


def measure(settings: Settings, pair: Pair, reporter: Reporter) -> Costs:
    usual = settings.threads or default_threads()
    most = max(usual, min(os.cpu_count() or 1, 2 * most_threads()))
    loader = Loader(replace(settings, threads=most), reporter)
    model = loader.main(pair)
    # Passes run on a thread of their own, as Ctrl-C would be lost in a call from llama.cpp into Python.
    with (
        closing(model.weights),
        ThreadPoolExecutor(1) as timer,
        reporter.progress("Timing passes") as advance,
    ):

        def timed(*arguments: int) -> float:
            return timer.submit(_time_pass, model, slot, *arguments).result()

        slot = model.open_slot()
        if isinstance(model, GpuContext):
            model.padding = None
        timed(usual, _CONTEXT, 0)
        # On a GPU, the third pass of a width is the first that CUDA replays.
        steps = range(3 if model.weights.offload else 1)
        jobs = {(width, step): partial(timed, usual, width) for width in WIDTHS for step in steps}
        seconds = _medians(jobs, _WIDTH_SECONDS, lambda share: advance(share, 2))
        by_threads: dict[int, dict[int, float]] = {}
        if loader.placer.placements(pair)[0].computes_on_cpu:
            counts = sorted({usual, most, most_threads(), *(2**n for n in range(most.bit_length()))})
            counts = [count for count in reversed(counts) if most / 16 <= count <= most]
            jobs = {
                (count, width): partial(timed, count, width) for count in counts for width in THREAD_WIDTHS
            }
            found = _medians(jobs, _THREAD_SECONDS, lambda share: advance(1 + share, 2))
            for (count, width), own in sorted(found.items()):
                by_threads.setdefault(count, {})[width] = own
    first, last = (
        {width: own for (width, step), own in seconds.items() if step == at} for at in (0, steps[-1])
    )
    return Costs(usual, model.weights.uses_kernels, last or first, first if steps[-1] else {}, by_threads)


def predict(by_width: Mapping[int, float], draft_step: float) -> list[Prediction]:
    """Returns the best chain at each acceptance rate, as Leviathan et al. do (arXiv 2211.17192)."""
    lengths = np.arange(max(by_width))
    rounds = np.interp(lengths + 1, [*by_width], [*by_width.values()]) + lengths * draft_step
    found = []
    for acceptance in _ACCEPTANCES:
        speed_ups = np.cumsum(acceptance**lengths) * by_width[1] / rounds
        found.append(Prediction(acceptance, int(speed_ups.argmax()), float(speed_ups.max())))
    return found


def _time_pass(model: Context, slot: int, threads: int, width: int, start: int = _CONTEXT) -> float:
    """A recurrent model may not be able to go back to `start`, and then goes on from where it can."""
    start = model.truncate(slot, start)
    model.use_threads(threads)
    tokens = np.random.default_rng(width).integers(0, model.vocab_size, width).tolist()
    began = time.perf_counter()
    model.extend(
        [Read(slot, tokens, start, width if width < _CONTEXT else 1, range(start - 1, start + width - 1))]
    )
    return time.perf_counter() - began


def _medians(
    jobs: Mapping[_Key, Callable[[], float]], seconds: float, advance: Callable[[float], None]
) -> dict[_Key, float]:
    """Runs the jobs in turns, so that a drifting machine slows them alike, until the time is up."""
    times: dict[_Key, list[float]] = {}
    began, queue = time.monotonic(), [*jobs.items()] * _TURNS
    for done, (key, job) in enumerate(queue):
        if (share := (time.monotonic() - began) / seconds) >= 1 and times:
            break
        advance(max(share, done / len(queue)))
        times.setdefault(key, []).append(job())
    return {key: statistics.median_low(own) for key, own in times.items()}
