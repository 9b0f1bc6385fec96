"""Runs a model on a single text, without a scheduler, for timing passes and for looking at them."""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np

from draftline.backend.context import Context
from draftline.backend.kernels.native import Kernels
from draftline.backend.weights import Weights
from draftline.decoding.model import Logits, Read


class Solo:
    def __init__(self, context: Context) -> None:
        self.context, self.vocab_size = context, context.vocab_size
        self._slot = context.open_slot()

    @classmethod
    def load(
        cls, path: Path, *, context_size: int, threads: int, kernels: Kernels | None, repack: bool = True
    ) -> Self:
        """Loads a model on the CPU."""
        weights = Weights(path, kernels=kernels, repack=repack)
        return cls(Context(weights, context_size=context_size, threads=threads))

    def extend(self, tokens: Sequence[int], start: int, outputs: int) -> Logits:
        """Reads `tokens` after the first `start` in the cache, and scores the last `outputs` of them."""
        parents = range(start - 1, start + len(tokens) - 1)
        return np.asarray(self.context.extend([Read(self._slot, tokens, start, outputs, parents)]))

    def truncate(self, length: int) -> int:
        return self.context.truncate(self._slot, length)

    def close(self) -> None:
        self.context.weights.close()
