"""What a weight format costs on this machine, with and without the kernels. Measured once, and kept."""

import json
import os
import statistics
import tempfile
import time
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import NamedTuple

from gguf import GGMLQuantizationType

from draftline import folders
from draftline.backend.kernels.library import Kernels
from draftline.backend.model import LlamaModel
from draftline.models import synthetic
from draftline.reporting import Reporter

VERIFY_WIDTH = 5

# 120 million weights: more than most caches hold, and written in a moment.
_SHAPE = synthetic.Shape(layers=2, width=2048, hidden=8192, heads=16, kv_heads=4, vocabulary=512)
_REPEATS = 9


class Cost(NamedTuple):
    """Seconds for each byte of weights, in a pass of one token and in one of `VERIFY_WIDTH`."""

    single: float
    verify: float


class FormatCosts(NamedTuple):
    kernels: Cost
    stock: Cost
    stock_unpacked: Cost
    """Stock kernels without their repacking: what is left to llama.cpp costs this while ours are on."""


def costs_of(name: str, kernels: Kernels, threads: int, reporter: Reporter) -> FormatCosts:
    record = folders.cache("kernels") / f"{kernels.fingerprint}-{name}-{threads}.json"
    with suppress(OSError, ValueError, TypeError):
        return FormatCosts(*(Cost(*map(float, cost)) for cost in json.loads(record.read_text())))
    with reporter.progress(f"Timing the CPU kernels on {name}"):
        costs = _measure(GGMLQuantizationType[name], kernels, threads)
    with suppress(OSError):
        partial = record.with_suffix(f".{os.getpid()}")
        partial.write_text(json.dumps(costs))
        partial.replace(record)
    return costs


def _measure(kind: GGMLQuantizationType, kernels: Kernels, threads: int) -> FormatCosts:
    """On a small stand-in, because loading the real model a second time could take minutes."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as loaded:
        path = Path(folder) / "stand-in.gguf"
        synthetic.write(path, _SHAPE, lambda name: kind, synthetic.zeros)
        size = path.stat().st_size
        models = []
        for used, repack in ((kernels, False), (None, True), (None, False)):
            model = LlamaModel(
                path, context_size=256, threads=threads, gpu_layers=0, kernels=used, repack=repack
            )
            models.append(loaded.enter_context(closing(model)))
        widths = (1, VERIFY_WIDTH)
        turns = [[[time_pass(model, 0, w) for w in widths] for model in models] for _ in range(_REPEATS)]
    typical = [
        Cost(
            *(statistics.median(turn[model][width] for turn in turns) / size for width in range(len(widths)))
        )
        for model in range(len(models))
    ]
    return FormatCosts(*typical)


def time_pass(model: LlamaModel, context: int, width: int) -> float:
    """Seconds to score `width` tokens after the first `context` that the model has read."""
    model.truncate(context)
    start = time.perf_counter()
    model.extend(range(3, 3 + width), context, width)
    return time.perf_counter() - start
