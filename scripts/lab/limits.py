"""Lower bounds on a pass's time, from the machine's read bandwidth and its peak 8-bit multiply-add rate."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from draftline.backend.kernels.native import Kernels

_STREAM_COUNTS = (1, 4, 8, 16)
_MAX_READ = 2**30
_ROUNDS = 2 * 10**7  # About 50 ms, the length of a pass, so that a busy host slows both alike.


class Limits(NamedTuple):
    read_bytes_per_second: float
    multiply_adds_per_second: float

    def seconds(self, tokens: int, *, weight_bytes: int, weights: int) -> float:
        """Every weight must be read once, and multiplied once for each token."""
        return max(
            weight_bytes / self.read_bytes_per_second, tokens * weights / self.multiply_adds_per_second
        )


class Meter:
    """Measures both limits on as many threads as the model gets. It reads the model's own pages."""

    def __init__(self, kernels: Kernels, model: Path, threads: int) -> None:
        self._kernels = kernels
        self._parts = np.array_split(np.memmap(model, mode="r")[-_MAX_READ:], threads)
        self._samples: list[list[float]] = []

    def sample(self) -> None:
        reads = [
            _rate([partial(self._kernels.read, part, streams) for part in self._parts])
            for streams in _STREAM_COUNTS
        ]
        self._samples.append([*reads, _rate([partial(self._kernels.multiply, _ROUNDS)] * len(self._parts))])

    def take(self) -> Limits:
        """Returns the medians of the samples since the last call, for the fastest number of read streams."""
        *reads, peak = np.median(self._samples, axis=0).tolist()
        self._samples.clear()
        return Limits(max(reads), peak)


def _rate(jobs: list[Callable[[], int]]) -> float:
    with ThreadPoolExecutor(len(jobs)) as pool:
        start = time.perf_counter()
        return sum(pool.map(lambda job: job(), jobs)) / (time.perf_counter() - start)
