"""Runs a model's forward passes in a llama.cpp context, whose KV cache has a slot for each text."""

import ctypes
import os
import resource
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager, nullcontext
from itertools import pairwise

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from draftline.backend import layout as layouts
from draftline.backend import library
from draftline.backend.batch import Batch, StatesAs
from draftline.backend.kernels.native import Workspace
from draftline.backend.layout import CELL_PADDING, Layout
from draftline.backend.recurrent import RecurrentSequences
from draftline.backend.sequences import SEQUENCES, Place, Sequences
from draftline.backend.tap import Tap
from draftline.backend.thread_pool import ThreadPool
from draftline.backend.thread_tuner import ThreadTuner
from draftline.backend.weights import Weights
from draftline.backend.windows import WindowedSequences
from draftline.decoding.model import MAX_WIDTH, AbortedError, Logits, Read, Rows
from draftline.errors import InputError, NoRoomError, RunError

_FULL, _ABORTED = 1, 2
_DECODE_FAILURES = {_FULL: "its cache is full", -1: "the batch was invalid"}
BANNED = -1e9
"""The score of a suppressed token. It is finite, so that sums and JSON can hold it."""
_WIDE = 65
"""A GPU runs all passes of this many tokens or more with the same code."""
_NO_ROW_LISTS = "LLAMA_KV_ROWS_DISABLE"
_DEFAULT_LAYOUT = Layout()

Placed = Sequence[tuple[Read, Sequence[Place]]]


class CacheFullError(RunError):
    pass


class Context:
    """Implements `decoding.model.Model`. It lasts until its weights are closed.

    With a `tuner`, `threads` is only the most that a pass will use.
    """

    is_head = False
    states_as: StatesAs = "state"

    def __init__(
        self,
        weights: Weights,
        *,
        context_size: int,
        threads: int,
        layout: Layout = _DEFAULT_LAYOUT,
        tuner: ThreadTuner | None = None,
        abort: library.AbortFlag | None = None,
        pool: ThreadPool | None = None,
    ) -> None:
        self.weights, self.vocab_size = weights, weights.vocab_size
        self.can_branch = self.is_head or not weights.is_recurrent
        self.tap: Tap | None = None
        self.was_cold, self._widths_run = False, set[int]()
        cells = layout.cells
        if context_size <= weights.original_context:  # Room for other requests must not change the text.
            cells = min(cells, weights.original_context // CELL_PADDING * CELL_PADDING)
        self.context_size, self.cells = context_size, max(cells, context_size)
        self.chunk_size = layouts.chunk_size(on_gpu=bool(weights.offload))
        self.threads = threads
        """The number of threads that the latest pass used."""
        self._capacity = layouts.widest_pass(on_gpu=bool(weights.offload))
        self._tuner, self._abort = tuner, abort
        self.workspace: Workspace | None = None
        if packed := weights.packed:
            self.workspace = Workspace(packed.kernels, threads, packed.pointer)
            weights.resources.callback(self.workspace.close)
        self._pool = pool or ThreadPool(threads)
        self._layout = layout._replace(windows=layout.windows if weights.window and self.can_branch else 0)
        self.handle = self._open(threads)
        self.arithmetic: tuple[object, ...] = (
            *weights.arithmetic,
            0 < weights.original_context < llama_cpp.llama_n_ctx(self.handle),
            *(layout.key_type, layout.value_type, bool(self._layout.windows)),
        )
        """Contexts on one file that agree in this compute identical results and save identical states."""
        self.slots = self._new_slots()
        self.most_slots = min(self.slots.most_slots, (self._layout.windows and layout.slots) or SEQUENCES)
        self.most_busy = min(self.slots.most_busy, self.most_slots)
        self.longest_shared_draft = self.slots.longest_shared_draft
        self._batch = weights.resources.enter_context(closing(Batch(self.handle, self._capacity)))
        if self.can_branch:
            self._batch.allow_all_sequences(self.handle)
        if abort:
            abort.watch(self.handle)
        if not weights.offload:  # llama.cpp has cleared a row of logits for each sequence. Few will be used.
            rows = llama_cpp.llama_n_seq_max(self.handle), self.vocab_size
            library.release_zeros(np.ctypeslib.as_array(llama_cpp.llama_get_logits(self.handle), rows))

    @property
    def node_left(self) -> str | None:
        """Names a node that llama.cpp has run and whose result may depend on a pass's width, or is None."""
        if not self.workspace:
            return "every node"
        return (
            "the layers that are not on the CPU" if self.weights.offload else self.workspace.node_left or None
        )

    @property
    def spare_leaves(self) -> int:
        return self.slots.spare_leaves

    def while_waiting(self, chore: Callable[[], None]) -> None:
        """Does a chore that need not be done at once. A GPU's context leaves it for its next pass."""
        chore()

    def use_threads(self, count: int) -> None:
        """It must be no more than the context was made with."""
        if count != self.threads:
            llama_cpp.llama_set_n_threads(self.handle, count, count)
            self.threads = count

    def survey(self) -> None:
        """Makes later passes compute nothing: they only inspect the graph to find `node_left`."""
        if self.workspace:
            self.workspace.survey()

    def limit_outputs(self, capacity: int, rows: NDArray[np.int32]) -> None:
        """Scores only the tokens in `rows`, and all others very low. Without our kernels it does nothing."""
        if self.workspace:
            self.workspace.shortlist(self.vocab_size, capacity, rows)

    def skip_layers(self, layers: Sequence[int]) -> None:
        """Makes later passes skip these layers. This needs our kernels."""
        assert self.workspace
        self.workspace.skip(layers)

    def open_slot(self) -> int:
        return self.slots.open_slot()

    def close_slot(self, slot: int) -> None:
        self.slots.close_slot(slot)

    def rest(self, slot: int) -> None:
        self.slots.rest(slot)

    def usable(self, slot: int, length: int) -> int:
        return self.slots.usable(slot, length)

    def share(self, source: int, target: int, length: int) -> None:
        self.slots.share(source, target, length)

    def save(self, slot: int, start: int, end: int) -> bytes | None:
        return self.slots.save(slot, start, end)

    def restore(self, slot: int, end: int, state: bytes) -> bool:
        return self.slots.restore(slot, end, state)

    def truncate(self, slot: int, length: int, path: Sequence[int] = ()) -> int:
        if length and (kept := self.slots.keep(slot, length, path)):
            return kept
        self.slots.clear(slot)
        return 0

    def extend(self, reads: Sequence[Read]) -> Rows:
        outputs = sum(read.outputs for read in reads)
        # llama.cpp aborts the process on most of these, and a freed context would crash it.
        if not (self.weights.close.alive and outputs <= MAX_WIDTH and all(map(self._is_valid, reads))):
            raise ValueError(f"cannot score {outputs} of {sum(len(read.tokens) for read in reads)} tokens")
        self.weights.check()
        self.was_cold = False
        if self.tap:
            self.tap.clear()
        # The scored tokens all go in the last call, because each call overwrites the logits. As many others
        # as fit go too, as a call of their own would read all the weights again.
        excess, tails = sum(len(read.tokens) for read in reads) - self._capacity, []
        for read in reads:
            unscored = len(read.tokens) - read.outputs
            # A head's graph gives wrong rows if only some tokens of a pass are scored.
            cut = unscored if self.is_head else min(self.slots.cut(read), unscored)
            head = min(max(cut, excess), unscored)
            for at, end in pairwise(
                [*range(0, cut, self.chunk_size), *range(cut, head, self.chunk_size), head]
            ):
                self._decode([read.part(at, end)])
            excess -= head
            tails.append(read.part(head, len(read.tokens)))
        logits = self._score([tail for tail in tails if tail.tokens])
        self.weights.check()  # A worker that was lost meanwhile has left zeros.
        return logits

    def _score(self, reads: Sequence[Read]) -> Rows:
        """Returns the rows in the order of `reads`. They are copied only if the batches change that."""
        if not reads:
            return self._logits(0)
        batches = self.slots.batches(reads)
        if [read.slot for read in batches[0]] == [read.slot for read in reads]:
            return self._scores_of(batches[0])
        rows: dict[int, Logits] = {}
        for batch in batches:
            logits = np.asarray(self._scores_of(batch)).copy()
            for read in batch:
                rows[read.slot], logits = logits[: read.outputs], logits[read.outputs :]
        return np.concatenate([rows[read.slot] for read in reads])

    def _scores_of(self, reads: Sequence[Read]) -> Rows:
        self._decode(reads)
        return self._logits(sum(read.outputs for read in reads))

    def _is_valid(self, read: Read) -> bool:
        fits = read.start + len(read.tokens) <= self.context_size and read.outputs <= len(read.tokens)
        return fits and all(0 <= token < self.vocab_size for token in read.tokens)

    def _logits(self, rows: int) -> Logits:
        if not rows:
            # Reading logits waits for a GPU, and timers need that.
            llama_cpp.llama_synchronize(self.handle)
            return np.empty((0, self.vocab_size), np.float32)
        start = llama_cpp.llama_get_logits(self.handle)
        return self._without_suppressed(np.ctypeslib.as_array(start, (rows, self.vocab_size)))

    def _without_suppressed(self, logits: Logits) -> Logits:
        if self.weights.suppressed:
            logits[:, self.weights.suppressed] = BANNED
        return logits

    def _decode(self, reads: Sequence[Read]) -> None:
        if self.tap:
            self.tap.before_pass()
        self.slots.make_room(sum(len(read.tokens) for read in reads))
        self._run([(read, self.slots.place(read.slot, read.start, read.parents)) for read in reads])
        for read in reads:
            self.slots.note_read(read)
        if self.tap:
            self.tap.after_pass(reads)
        if self.weights.packed:
            self.weights.packed.read_ahead()

    def _run(self, placed: Placed) -> None:
        self._batch.clear()
        for read, places in placed:
            self._batch.add(read, places, self.states_as)
        self._run_batch()

    def _run_batch(self) -> None:
        """Decodes the batch on as many threads as any tuner says, and tells it how that went."""
        tuner, width = self._tuner, self._batch.width
        if not tuner:
            self._process(llama_cpp.LLAMA_PROCESS_TYPE_DECODE)
            return
        self.use_threads(tuner.choose(width))
        began, before = time.monotonic(), _usage()
        self._process(llama_cpp.LLAMA_PROCESS_TYPE_DECODE)
        after = _usage()
        # A pass that waited for the disk or for a device says nothing about the thread count.
        if after[1] == before[1] and not self.weights.offload:
            tuner.record(width, time.monotonic() - began, after[0] - before[0])

    def _process(self, kind: int) -> None:
        """Runs the batch through the decoder or the encoder, or raises."""
        self._pool.attach(self.handle)
        if self.workspace:
            self.workspace.begin_pass(self._batch.width, self._batch.positions, self._batch.owners)
        if (
            self.weights.offload.has_local_gpu
            and (width := min(self._batch.width, _WIDE)) not in self._widths_run
        ):
            self.was_cold = True
            self._widths_run.add(width)
        if not (status := llama_cpp.llama_process(self.handle, kind, self._batch.handle)):
            return
        if status == _ABORTED:
            self.slots.note_abort()
            raise AbortedError
        self.weights.check()
        cause = _DECODE_FAILURES.get(status, "it ran out of memory or its device failed")
        raise (CacheFullError if status == _FULL else RunError)(
            f"llama.cpp could not run {self.weights.path.name}, because {cause} (code {status}): "
            "try again, with a smaller --ctx-size or fewer --gpu-layers if it recurs."
        )

    def _new_slots(self) -> Sequences | RecurrentSequences:
        window, windows = self.weights.window, self._layout.windows
        if not self.can_branch:
            ends = self.weights.vocabulary.message_ends if self._layout.spare_bytes else frozenset()
            return RecurrentSequences(self.handle, self._layout.spare_bytes, ends)
        cells = layouts.window_cells(window, windows, on_gpu=bool(self.weights.offload))
        if windows and cells < llama_cpp.llama_n_ctx(self.handle):
            ends = self.weights.vocabulary.message_ends
            return WindowedSequences(self.handle, window, cells, self._capacity, self.context_size, ends)
        return Sequences(self.handle, window)

    def _parameters(self, threads: int) -> llama_cpp.llama_context_params:
        weights, layout = self.weights, self._layout
        params: llama_cpp.llama_context_params = llama_cpp.llama_context_default_params()
        params.n_batch = params.n_ubatch = self._capacity
        params.n_ctx = max(self.cells, self._capacity)  # Or llama.cpp would clamp its batch to the context.
        params.n_outputs_max = MAX_WIDTH
        if self.can_branch:
            # Trees use all the sequences whatever `n_seq_max` is: see `Batch.allow_all_sequences`. It must
            # not be 1, or some architectures would assume that sequence 0 is the only one. On a device it is
            # 2, because Metal would reserve gigabytes for the attention of 256.
            params.kv_unified = True
            params.n_seq_max = layout.windows or (2 if weights.offload else SEQUENCES)
        else:
            params.n_rs_seq, params.n_seq_max = layout.snapshots, layout.sequences
            params.kv_unified = layout.sequences > 1
            params.n_ctx += (layout.sequences - 1) * layout.snapshots  # For the padding of drafts.
        params.swa_full = not layout.windows
        params.type_k, params.type_v = _type_number(layout.key_type), _type_number(layout.value_type)
        params.n_threads = params.n_threads_batch = threads
        params.no_perf = True
        return params

    def _open(self, threads: int) -> llama_cpp.llama_context_p:
        weights, params = self.weights, self._parameters(threads)
        blame = weights.unloadable("its shapes failed a consistency check")
        adopting = self.workspace.adopting() if self.workspace else nullcontext()
        with adopting, weights.registry(), _row_lists(wanted=not weights.offload), library.slow_call(blame):
            context: llama_cpp.llama_context_p | None = llama_cpp.llama_init_from_model(
                weights.handle, params
            )
            if context:
                weights.resources.callback(llama_cpp.llama_free, context)
        weights.check()
        if not context:
            reason = library.take_error()
            if library.is_lack_of_memory(reason):
                raise NoRoomError(
                    f"llama.cpp cannot fit {weights.path.name} with a context of {self.context_size:,} "
                    f"({reason}): lower --ctx-size or --gpu-layers."
                )
            if {self._layout.key_type, self._layout.value_type} != {"f16"}:
                raise InputError(
                    f"{weights.path.name} cannot have this cache ({reason}): drop -ctk and -ctv."
                )
            raise RunError(f"llama.cpp cannot run {weights.path.name} ({reason}): see what -v prints.")
        if count := len(weights.adapters):
            handles = (llama_cpp.llama_adapter_lora_p_ctypes * count)(*weights.adapters)
            llama_cpp.llama_set_adapters_lora(context, handles, count, (ctypes.c_float * count)(*[1] * count))
        return context


@contextmanager
def _row_lists(*, wanted: bool) -> Iterator[None]:
    """Sets whether a new context gives attention a list of each sequence's cells, or only a mask.

    With lists, Metal reserves a copy of a layer's cache for each sequence, and CUDA cannot use its kernel for
    one token. llama.cpp takes this setting only from the environment.
    """
    if wanted or _NO_ROW_LISTS in os.environ:
        yield
        return
    os.environ[_NO_ROW_LISTS] = "1"
    try:
        yield
    finally:
        del os.environ[_NO_ROW_LISTS]


def _type_number(name: str) -> int:
    numbers = range(llama_cpp.GGML_TYPE_COUNT)
    return next(n for n in numbers if library.call("type_name", n, result=ctypes.c_char_p) == name.encode())


def _usage() -> tuple[float, int]:
    """Returns the process's CPU seconds and reads from disk so far."""
    used = resource.getrusage(resource.RUSAGE_SELF)
    return used.ru_utime + used.ru_stime, used.ru_majflt + used.ru_inblock
