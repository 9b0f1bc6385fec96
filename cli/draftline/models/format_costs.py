"""What a weight format costs on this machine, with and without the kernels. Measured once, and kept."""

import statistics
import tempfile
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import NamedTuple

from draftline import records
from draftline.backend.kernels.library import Kernels
from draftline.backend.model import LlamaModel
from draftline.reporting import Reporter

WIDTHS = (1, 2, 3, 4, 5, 6, 8, 12)
_REPEATS = 7

Cost = dict[int, float]
"""Seconds for each byte of weights, by the width of the pass."""


class FormatCosts(NamedTuple):
    kernels: Cost
    stock: Cost
    stock_unpacked: Cost
    """Stock kernels without their repacking: what is left to llama.cpp costs this while ours are on."""


def costs_of(name: str, kernels: Kernels, threads: int, reporter: Reporter) -> FormatCosts:
    record = records.path_for("kernels", kernels.fingerprint, name, threads)
    with suppress(ValueError, TypeError, KeyError):
        kept = FormatCosts(
            *({width: float(cost[str(width)]) for width in WIDTHS} for cost in records.read(record))
        )
        if all(0 < seconds < 1 for cost in kept for seconds in cost.values()):
            return kept
    with reporter.progress(f"Timing the CPU kernels on {name}"):
        costs = _measure(name, kernels, threads)
    records.write(record, costs)
    return costs


def _measure(name: str, kernels: Kernels, threads: int) -> FormatCosts:
    """On a small stand-in, because loading the real model a second time could take minutes."""
    from gguf import GGMLQuantizationType

    from draftline.models import synthetic

    # 120 million weights: more than most caches hold, and written in a moment.
    shape = synthetic.Shape(layers=2, width=2048, hidden=8192, heads=16, kv_heads=4, vocabulary=512)
    with tempfile.TemporaryDirectory() as folder, ExitStack() as loaded:
        path = Path(folder) / "stand-in.gguf"
        synthetic.write(path, shape, lambda _: GGMLQuantizationType[name], synthetic.zeros)
        size = path.stat().st_size
        models = []
        for used, repack in ((kernels, True), (None, True), (None, False)):
            model = LlamaModel(
                path, context_size=256, threads=threads, gpu_layers=0, kernels=used, repack=repack
            )
            models.append(loaded.enter_context(closing(model)))
        # The models take turns at each width, so that none finds its weights still in the CPU's cache.
        turns = [
            {(model, w): time_pass(model, 0, w) for w in WIDTHS for model in models} for _ in range(_REPEATS)
        ]
    return FormatCosts(
        *({w: statistics.median(turn[model, w] for turn in turns) / size for w in WIDTHS} for model in models)
    )


def time_pass(model: LlamaModel, context: int, width: int) -> float:
    """Seconds to score `width` tokens after the first `context` that the model has read."""
    model.truncate(context)
    start = time.perf_counter()
    model.extend(range(3, 3 + width), context, width)
    return time.perf_counter() - start
