"""A llama.cpp context: a cache that slots share, and passes over one model's weights."""

import ctypes
import resource
import time
from collections.abc import Sequence
from contextlib import closing

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from draftline.backend import library
from draftline.backend.checkpoints import Checkpoints
from draftline.backend.hook import Workspace
from draftline.backend.sequences import SEQUENCES, Sequences
from draftline.backend.thread_tuner import ThreadTuner
from draftline.backend.weights import Weights
from draftline.decoding.model import MAX_WIDTH, AbortedError, Logits, Read
from draftline.errors import RunError

# On a CPU, smaller chunks of a prompt are read as fast, and take less memory.
_CPU_CHUNK, _GPU_CHUNK = 128, 512

_CELL_PADDING = 256  # llama.cpp rounds a cache up to a multiple of this.

_ABORTED = 2
_DECODE_FAILURES = {1: "its cache is full", -1: "the batch was invalid"}


class Context:
    """Implements `decoding.model.Model`. It lasts until its weights are closed.

    `cells` is the size of the cache, by default that of one full context. With a `tuner`, `threads` is only
    the most that a pass will use.
    """

    def __init__(
        self,
        weights: Weights,
        *,
        context_size: int,
        threads: int,
        cells: int = 0,
        tuner: ThreadTuner | None = None,
        abort: library.AbortFlag | None = None,
    ) -> None:
        self.weights, self.vocab_size, self.can_branch = weights, weights.vocab_size, not weights.is_recurrent
        if context_size <= weights.original_context:  # Room for other requests must not change the text.
            cells = min(cells, weights.original_context // _CELL_PADDING * _CELL_PADDING)
        self.context_size, self.cells = context_size, max(cells, context_size)
        self.chunk_size = _GPU_CHUNK if weights.uses_gpu else _CPU_CHUNK
        self.threads = threads
        """Of the latest pass."""
        self._capacity = max(self.chunk_size, MAX_WIDTH)
        self._tuner, self._abort = tuner, abort
        self._workspace: Workspace | None = None
        self._context = self._open(threads)
        self.arithmetic = (
            *weights.arithmetic,
            0 < weights.original_context < llama_cpp.llama_n_ctx(self._context),
        )
        """Contexts on one file give the same bits if they agree in this."""
        self._slots = (
            Sequences(self._context, weights.window) if self.can_branch else Checkpoints(self._context)
        )
        self.most_slots = self._slots.most_slots
        self._batch = llama_cpp.llama_batch_init(self._capacity, 0, SEQUENCES)
        weights.resources.callback(llama_cpp.llama_batch_free, self._batch)
        self._owners = (ctypes.c_int32 * self._capacity)()
        if abort:
            abort.watch(self._context)
        if not weights.uses_gpu:  # llama.cpp has cleared a row of logits for each sequence. Few will be used.
            library.release_zeros(self._logits(llama_cpp.llama_n_seq_max(self._context)))

    @property
    def node_left(self) -> str | None:
        """A node so far that llama.cpp ran and whose bits may depend on a pass's width, or None."""
        return (self._workspace.node_left or None) if self._workspace else "every node"

    @property
    def spare_leaves(self) -> int:
        return self._slots.spare_leaves

    def survey(self) -> None:
        """From now on, passes only find `node_left`, and compute nothing."""
        if self._workspace:
            self._workspace.survey()

    def limit_outputs(self, capacity: int, rows: NDArray[np.int32]) -> None:
        """Score only these tokens, and all others very low. It does nothing on llama.cpp's own kernels."""
        if self._workspace:
            self._workspace.shortlist(self.vocab_size, capacity, rows)

    def open_slot(self) -> int:
        return self._slots.open_slot()

    def close_slot(self, slot: int) -> None:
        self._slots.close_slot(slot)

    def share(self, source: int, target: int, length: int) -> None:
        self._slots.share(source, target, length)

    def save(self, slot: int, start: int, end: int) -> bytes | None:
        return self._slots.save(slot, start, end)

    def restore(self, slot: int, end: int, state: bytes) -> bool:
        return self._slots.restore(slot, end, state)

    def truncate(self, slot: int, length: int, path: Sequence[int] = ()) -> int:
        if length and (kept := self._slots.keep(slot, length, path)):
            return kept
        self._slots.clear(slot)
        return 0

    def extend(self, reads: Sequence[Read]) -> Logits:
        outputs = sum(read.outputs for read in reads)
        # llama.cpp aborts the process on most of these, and a freed context would crash it.
        if not (self.weights.close.alive and outputs <= MAX_WIDTH and all(map(self._is_valid, reads))):
            raise ValueError(f"cannot score {outputs} of {sum(len(read.tokens) for read in reads)} tokens")
        self.weights.check_file()
        # The scored tokens all go in the last call, because each call overwrites the logits. As many others
        # as fit go too, as a call of their own would read all the weights again.
        excess, tails = sum(len(read.tokens) for read in reads) - self._capacity, []
        for read in reads:
            unscored = len(read.tokens) - read.outputs
            head = min(max(self._slots.cut(read), excess), unscored)
            for at in range(0, head, self.chunk_size):
                self._decode([read.part(at, min(at + self.chunk_size, head))])
            excess -= head
            tails.append(read.part(head, len(read.tokens)))
        if any(tail.tokens for tail in tails):
            self._decode(tails)
        return self._logits(outputs)

    def _is_valid(self, read: Read) -> bool:
        fits = read.start + len(read.tokens) <= self.context_size and read.outputs <= len(read.tokens)
        return fits and all(0 <= token < self.vocab_size for token in read.tokens)

    def _logits(self, rows: int) -> Logits:
        if not rows:
            # Reading logits waits for a GPU, and timers need that.
            llama_cpp.llama_synchronize(self._context)
            return np.empty((0, self.vocab_size), np.float32)
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._context), (rows, self.vocab_size))

    def _fill_batch(self, reads: Sequence[Read]) -> int:
        batch, width = self._batch, 0
        for read in reads:
            places = self._slots.place(read.slot, read.start, read.parents)
            for at, (position, sequences) in enumerate(places):
                batch.token[width], batch.pos[width] = read.tokens[at], position
                batch.logits[width] = at >= len(places) - read.outputs
                batch.n_seq_id[width], self._owners[width] = len(sequences), read.slot
                tags = batch.seq_id[width]
                for number, sequence in enumerate(sequences):
                    tags[number] = sequence
                width += 1
        batch.n_tokens = width
        return width

    def _decode(self, reads: Sequence[Read]) -> None:
        width = self._fill_batch(reads)
        if self._workspace:
            self._workspace.begin_pass(width, self._batch.pos, self._owners)
        if self._tuner and (threads := self._tuner.choose(width)) != self.threads:
            llama_cpp.llama_set_n_threads(self._context, threads, threads)
            self.threads = threads
        began, cpu_began, disk_reads = time.monotonic(), time.process_time(), _disk_reads()
        status = llama_cpp.llama_decode(self._context, self._batch)
        if status == _ABORTED:
            raise AbortedError
        if status:
            cause = _DECODE_FAILURES.get(status, "it ran out of memory or its device failed")
            raise RunError(
                f"llama.cpp could not run {self.weights.path.name}, because {cause} (code {status}): "
                "try again, with a smaller --ctx-size or fewer --gpu-layers if it recurs."
            )
        if self._tuner and _disk_reads() == disk_reads:  # Waiting for the disk says nothing about the cores.
            self._tuner.record(width, time.monotonic() - began, time.process_time() - cpu_began)

    def _open(self, threads: int) -> llama_cpp.llama_context_p:
        weights, params = self.weights, llama_cpp.llama_context_default_params()
        params.n_batch = params.n_ubatch = self._capacity
        params.n_ctx = max(self.cells, self._capacity)  # Or llama.cpp would clamp its batch to the context.
        params.n_outputs_max = MAX_WIDTH
        if self.can_branch:  # A recurrent model would keep a whole state for each sequence.
            params.kv_unified, params.n_seq_max = True, SEQUENCES
        params.n_threads = params.n_threads_batch = threads
        params.swa_full = True  # Or a rollback could need cells that the window has already dropped.
        params.no_perf = True
        if weights.packed:
            self._workspace = weights.resources.enter_context(closing(weights.packed.workspace(threads)))
            params.cb_eval = ctypes.cast(self._workspace.hook, llama_cpp.ggml_backend_sched_eval_callback)
            params.cb_eval_user_data = self._workspace.pointer
        with library.slow_call(weights.unloadable("its shapes failed a consistency check")):
            context: llama_cpp.llama_context_p | None = llama_cpp.llama_init_from_model(
                weights.handle, params
            )
            if context:
                weights.resources.callback(llama_cpp.llama_free, context)
        if not context:
            raise RunError(
                f"llama.cpp cannot fit {weights.path.name} with a context of {self.context_size:,} "
                f"({library.take_error()}): lower --ctx-size or --gpu-layers."
            )
        return context


def _disk_reads() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_majflt
