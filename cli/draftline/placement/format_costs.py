"""Times a weight format on this machine, with and without our kernels, and keeps the result."""

import os
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from draftline.backend.free_cpus import FreeCpus
from draftline.backend.kernels.native import Kernels
from draftline.backend.solo import Solo
from draftline.reporting import Reporter
from draftline.storage import records

WIDTHS = (1, 2, 3, 4, 5, 6, 8, 12)
_REPEATS = 7

# Timings are not kept if a typical pass took this many times as long as the best of its kind.
_ERRATIC = 1.5
_RETRY_SECONDS = 600

Cost = dict[int, float]
"""Seconds for each byte of weights, by the width of the pass."""


class FormatCosts(NamedTuple):
    kernels: Cost
    stock: Cost
    stock_unpacked: Cost
    """llama.cpp's kernels without repacking. While ours are on, formats that they lack cost this."""


def costs_of(name: str, kernels: Kernels, threads: int, reporter: Reporter) -> FormatCosts | None:
    """Returns a format's costs, or None if the machine is too busy to time. It retries after ten minutes."""
    record = records.path_for("kernels", kernels.fingerprint, name, threads)
    with suppress(TypeError, KeyError):
        if 0 <= time.time() - records.read(record)["busy_at"] < _RETRY_SECONDS:
            return None
    with suppress(ValueError, TypeError, KeyError):
        kept = FormatCosts(
            *({width: float(cost[str(width)]) for width in WIDTHS} for cost in records.read(record))
        )
        if all(0 < seconds < 1 for cost in kept for seconds in cost.values()):
            return kept
    with reporter.progress(f"Timing the CPU kernels on {name}"):
        costs = _measure(name, kernels, threads)
    records.write(record, costs or {"busy_at": time.time()})
    return costs


def _measure(name: str, kernels: Kernels, threads: int) -> FormatCosts | None:
    """Times a small stand-in model, because loading the real one a second time could take minutes."""
    free_cpus, needed = FreeCpus(), min(threads, os.cpu_count() or threads)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as loaded:
        path = Path(folder) / "stand-in.gguf"
        _write_stand_in(path, name)
        size = path.stat().st_size
        models = []
        for used, repack in ((kernels, True), (None, True), (None, False)):
            model = Solo.load(path, context_size=256, threads=threads, kernels=used, repack=repack)
            models.append(loaded.enter_context(closing(model)))
        # Passes run on a thread of their own, so that the threads which llama.cpp starts end with it.
        timer = loaded.enter_context(ThreadPoolExecutor(1))
        # The models take turns at each width, so that none finds its weights still in the CPU's cache.
        seconds: dict[tuple[Solo, int], list[float]] = {(m, w): [] for w in WIDTHS for m in models}
        busy_passes = 0
        for (model, width), own in [*seconds.items()] * _REPEATS:
            own.append(timer.submit(time_pass, model, 0, width).result())
            busy_passes += (free_cpus.count() or needed) < needed
            if busy_passes > len(seconds):  # A moment's work by another program spoils no median.
                return None
    if statistics.median(statistics.median(own) / min(own) for own in seconds.values()) > _ERRATIC:
        return None
    return FormatCosts(
        *({w: statistics.median(seconds[model, w]) / size for w in WIDTHS} for model in models)
    )


def _write_stand_in(path: Path, name: str) -> None:
    """Writes a Llama of 120 million weights: more than most caches hold, and written in a moment.

    They are zeros, which are valid in every format and take as long to multiply as other weights.
    """
    import gguf  # Slow to import.

    from draftline.models import synthetic

    def zeros(kind: gguf.GGMLQuantizationType, rows: int, columns: int) -> NDArray[np.uint8]:
        return np.zeros(gguf.quant_shape_to_byte_shape((rows, columns), kind), np.uint8)

    shape = synthetic.Shape(layers=2, width=2048, hidden=8192, heads=16, kv_heads=4, vocabulary=512)
    synthetic.write(path, shape, lambda _: gguf.GGMLQuantizationType[name], zeros)


def time_pass(model: Solo, context: int, width: int) -> float:
    """Returns the seconds to score `width` tokens after the first `context` in the model's cache."""
    model.truncate(context)
    start = time.perf_counter()
    model.extend(range(3, 3 + width), context, width)
    return time.perf_counter() - start
