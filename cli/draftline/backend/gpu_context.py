"""A context whose last layers are on a local GPU, where passes are so short that overhead counts."""

import time
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import llama_cpp

from draftline.backend.context import CacheFullError, Context, Placed
from draftline.backend.gpu_logits import GpuLogits
from draftline.backend.padding import Padding
from draftline.backend.sequences import Sequences
from draftline.backend.weights import Weights
from draftline.decoding.model import LazyRows, Logits, Read, Rows

_MOST_UNSCORED = 16
"""A draft's pass with more unscored tokens than this reads a prompt, and is not padded."""
_LIKELY_ROWS = 3
"""A tree's first rows are its likeliest chain. They are copied with the pass, and the others only if used."""


class GpuContext(Context):
    def __init__(self, weights: Weights, *, is_draft: bool, **options: Any) -> None:
        self._is_draft, self._gpu_logits = is_draft, GpuLogits(weights.vocab_size)
        self._chores: deque[Callable[[], None]] = deque()
        super().__init__(weights, **options)
        offload = weights.offload
        is_whole = offload.count > llama_cpp.llama_model_n_layer(weights.handle) and not offload.cpu_experts
        self.padding = Padding() if is_whole and self.can_branch and not offload.links else None
        self._padded_to = 0
        """The width of the last pass if it was padded. All the tokens of such a pass are scored."""

    def while_waiting(self, chore: Callable[[], None]) -> None:
        self._chores.append(chore)

    def _open(self, threads: int) -> llama_cpp.llama_context_p:
        with self._gpu_logits.adopting(self.weights.offload.layers[-1][0]):
            return super()._open(threads)

    def _scores_of(self, reads: Sequence[Read]) -> Rows:
        began = time.perf_counter()
        self._decode(reads)
        sources: list[int] = []  # For each row that was asked for, its place among the pass's rows.
        likely: list[int] = []
        width = 0
        for read in reads:
            width += len(read.tokens)
            start = width - read.outputs if self._padded_to else len(sources)
            at_once = read.outputs if self._is_draft else min(read.outputs, _LIKELY_ROWS)
            likely += range(len(sources), len(sources) + at_once)
            sources += range(start, start + read.outputs)
        if self._gpu_logits.were_withheld:
            self._gpu_logits.copy(likely, sources, wait=False)
        while self._chores:
            self._chores.popleft()()
        if not self._gpu_logits.were_withheld:
            return self._logits(self._padded_to)[sources] if self._padded_to else self._logits(len(sources))
        llama_cpp.llama_synchronize(self.handle)
        if self.padding and self._may_pad(reads) and not self.was_cold:
            self.padding.record(width, self._padded_to, time.perf_counter() - began)
        return self._lazy_rows(sources, {*likely})

    def _lazy_rows(self, sources: Sequence[int], arrived: set[int]) -> LazyRows:
        logits = self._gpu_logits.on_host(len(sources))

        def fetch(rows: range) -> Logits:
            self._gpu_logits.copy([row for row in rows if row not in arrived], sources, wait=True)
            arrived.update(rows)
            return self._without_suppressed(logits[rows.start : rows.stop])

        return LazyRows(fetch, range(len(sources)))

    def _run(self, placed: Placed) -> None:
        width, outputs = sum(len(read.tokens) for read, _ in placed), sum(read.outputs for read, _ in placed)
        self._padded_to = 0
        if self.padding and self._may_pad([read for read, _ in placed]):
            used = len({sequence for _, places in placed for place in places for sequence in place.sequences})
            wanted = self.padding.choose(width, used, outputs)
            if wanted and self._run_padded(placed, wanted, used):
                self._padded_to = wanted
                return
        # llama.cpp reorders the rows of a recurrent model's texts, and does that on the host.
        with self._gpu_logits.withheld(outputs if self.can_branch or len(placed) == 1 else 0):
            super()._run(placed)

    def _may_pad(self, reads: Sequence[Read]) -> bool:
        """Plain decoding is never padded, so that its cost is known, and its text depends on no timing."""
        width, outputs = sum(len(read.tokens) for read in reads), sum(read.outputs for read in reads)
        if self._is_draft:
            return outputs > 0 and width - outputs <= _MOST_UNSCORED
        return len(reads) < outputs == width

    def _run_padded(self, placed: Placed, width: int, sequences: int) -> bool:
        """Returns False if there is no room for the padding.

        The number of sequences is part of a pass's shape too, so the padding makes that equal to the width.
        """
        assert isinstance(self.slots, Sequences)
        with self.slots.spare(width - sequences) as spare:
            if not spare:
                return False
            self._batch.clear()
            for read, places in placed:
                self._batch.add(read._replace(outputs=len(places)), places)
            self._batch.pad(width, spare)
            try:
                with self._gpu_logits.withheld(width):
                    self._run_batch()
            except CacheFullError:
                return False
        return True
