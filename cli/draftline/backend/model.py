"""A GGUF loaded into llama.cpp, with one context."""

import ctypes
import math
import os
import resource
import time
import weakref
from collections.abc import Sequence
from contextlib import ExitStack, closing, nullcontext
from functools import cached_property
from pathlib import Path

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from draftline.backend import library
from draftline.backend.checkpoints import Checkpoints
from draftline.backend.kernels.library import Kernels, Workspace
from draftline.backend.sequences import SEQUENCES, Sequences
from draftline.backend.thread_tuner import ThreadTuner
from draftline.backend.vocabulary import Vocabulary
from draftline.errors import InputError, RunError
from draftline.speculation.model import MAX_WIDTH, Logits

# On a CPU, smaller pieces of a prompt are read as fast, and take less memory.
_CPU_BATCH, _GPU_BATCH = 128, 512
# Listening for Ctrl-C costs about a millisecond a pass, so a quick one is left to finish.
_QUICK_WIDTH, _QUICK_SECONDS = 32, 0.2

_SURVEY_WIDTH = 70  # Some recurrent layers change their method beyond 64 tokens.

_DECODE_FAILURES = {1: "its cache is full", 2: "the pass was aborted", -1: "the batch was invalid"}


class LlamaModel:
    """Implements `speculation.model.Model`. `gpu_layers` of -1 means all.

    With `repack`, the weights are copied into the order that is fastest for the kernels, ours or llama.cpp's.
    With a `tuner`, `threads` is only the most that a pass will use.
    """

    def __init__(
        self,
        path: Path,
        *,
        context_size: int,
        threads: int,
        gpu_layers: int,
        kernels: Kernels | None,
        repack: bool = True,
        tuner: ThreadTuner | None = None,
    ) -> None:
        library.start()
        self.path = path
        self.context_size = context_size
        self.uses_kernels, self.uses_gpu = kernels is not None, gpu_layers != 0
        self.kernel_build = kernels and kernels.fingerprint
        self._batch_size = _GPU_BATCH if gpu_layers else _CPU_BATCH
        self._last_seconds = math.inf
        self._tuner = tuner
        self.threads = threads
        """Of the latest pass."""
        self._workspace: Workspace | None = None
        self._resources = ExitStack()
        self.close = weakref.finalize(self, self._resources.close)
        try:
            self._model = self._load(gpu_layers, repack and not kernels)
            self.can_branch = not (
                llama_cpp.llama_model_is_recurrent(self._model)
                or llama_cpp.llama_model_is_hybrid(self._model)
            )
            self._context = self._open_context(threads, kernels, repack)
        except BaseException:
            self.close()
            raise
        # A saved sequence lacks the cells that a sliding window has passed, which a rollback would need.
        can_move = not llama_cpp.llama_model_n_swa(self._model)
        self._sequences = (
            Sequences(self._context, can_move=can_move) if self.can_branch else Checkpoints(self._context)
        )
        self._batch = llama_cpp.llama_batch_init(max(self._batch_size, MAX_WIDTH), 0, MAX_WIDTH)
        self._resources.callback(llama_cpp.llama_batch_free, self._batch)
        self.vocab_size: int = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self._model))
        if not gpu_layers:  # llama.cpp has cleared a row of logits for each sequence. Few will be used.
            rows = llama_cpp.llama_n_seq_max(self._context)
            library.release_zeros(self._logits(rows))

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self._model, self.path)

    @property
    def node_left(self) -> str | None:
        """A node so far that llama.cpp ran and whose bits may depend on a pass's width, or None."""
        return (self._workspace.node_left or None) if self._workspace else "every node"

    def survey(self) -> None:
        """Find `node_left` without computing anything. The model is of no other use afterwards."""
        if self._workspace:
            self._workspace.survey()
            for width in (1, _SURVEY_WIDTH):
                self.truncate(0)
                self.extend([0] * min(width, self.context_size), 0, 1)

    def limit_outputs(self, capacity: int, rows: NDArray[np.int32]) -> None:
        """Score only these tokens, and all others very low. It does nothing on llama.cpp's own kernels."""
        if self._workspace and self.close.alive:
            self._workspace.shortlist(self.vocab_size, capacity, rows)

    def extend(
        self, tokens: Sequence[int], start: int, outputs: int, parents: Sequence[int] | None = None
    ) -> Logits:
        # llama.cpp aborts the process on most of these, and a freed context would crash it.
        fits = start + len(tokens) <= self.context_size and outputs <= min(len(tokens), MAX_WIDTH)
        if not (self.close.alive and fits and all(0 <= token < self.vocab_size for token in tokens)):
            raise ValueError(f"cannot score {outputs} of {len(tokens)} tokens at position {start}")
        if parents is None:
            parents = range(start - 1, start + len(tokens) - 1)
        # The scored tokens all go in the last call, because each call overwrites the logits. A few tokens
        # before them go too, as a call of their own would read all the weights again.
        last = max(len(tokens) - max(self._batch_size, outputs), 0) if len(tokens) > MAX_WIDTH else 0
        last = self._sequences.cut(start, len(tokens), outputs) or last
        try:
            for at in range(0, last, self._batch_size):
                piece = slice(at, min(at + self._batch_size, last))
                self._decode(tokens[piece], start + at, parents[piece], outputs=0)
            if tokens:
                self._decode(tokens[last:], start + last, parents[last:], outputs)
        except KeyboardInterrupt:
            self._sequences.drop_branches()
            raise
        return self._logits(outputs)

    def truncate(self, length: int, path: Sequence[int] = ()) -> int:
        if not self.close.alive:
            return 0
        if length and (kept := self._sequences.keep(length, path)):
            return kept
        self._sequences.clear()
        return 0

    def _logits(self, rows: int) -> Logits:
        if not rows:
            # Reading logits waits for a GPU, and timers need that.
            llama_cpp.llama_synchronize(self._context)
            return np.empty((0, self.vocab_size), np.float32)
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(self._context), (rows, self.vocab_size))

    def _decode(self, tokens: Sequence[int], start: int, parents: Sequence[int], outputs: int) -> None:
        batch = self._batch
        batch.n_tokens = len(tokens)
        for i, (position, sequences) in enumerate(self._sequences.place(start, parents)):
            batch.token[i] = tokens[i]
            batch.pos[i] = position
            batch.n_seq_id[i] = len(sequences)
            tags = batch.seq_id[i]
            for at, sequence in enumerate(sequences):
                tags[at] = sequence
            batch.logits[i] = i >= len(tokens) - outputs
        may_be_slow = len(tokens) > _QUICK_WIDTH or self._last_seconds > _QUICK_SECONDS
        if self._workspace:
            self._workspace.begin_pass()
        if self._tuner and (threads := self._tuner.choose(len(tokens))) != self.threads:
            llama_cpp.llama_set_n_threads(self._context, threads, threads)
            self.threads = threads
        began, cpu_began, disk_reads = time.monotonic(), time.process_time(), _disk_reads()
        with library.abortable(self._context) if may_be_slow else nullcontext():
            status = llama_cpp.llama_decode(self._context, batch)
        self._last_seconds = time.monotonic() - began
        if self._tuner and _disk_reads() == disk_reads:  # Waiting for the disk says nothing about the cores.
            self._tuner.record(len(tokens), self._last_seconds, time.process_time() - cpu_began)
        if status:
            cause = _DECODE_FAILURES.get(status, "it ran out of memory or its device failed")
            raise RunError(
                f"llama.cpp could not run {self.path.name}, because {cause} (code {status}): "
                "try again, with a smaller --ctx-size or fewer --gpu-layers if it recurs."
            )

    def _load(self, gpu_layers: int, repack: bool) -> llama_cpp.llama_model_p:
        params = llama_cpp.llama_model_default_params()
        params.n_gpu_layers = gpu_layers
        params.use_extra_bufts = repack
        no_devices = (ctypes.c_void_p * 1)()
        if not gpu_layers:  # Or a GPU build would still send it the wide passes.
            params.devices = ctypes.cast(no_devices, ctypes.c_void_p)
        with library.slow_call(self._unloadable("it failed a consistency check")) as interrupted:
            go_on = llama_cpp.llama_progress_callback(lambda *_: not interrupted.is_set())
            params.progress_callback = go_on
            model: llama_cpp.llama_model_p | None
            model = llama_cpp.llama_model_load_from_file(os.fsencode(self.path), params)
            if model:
                self._resources.callback(llama_cpp.llama_model_free, model)
        if not model:
            reason = library.take_error()
            raise self._no_room(reason) if "alloc" in reason else self._unloadable(reason)
        if llama_cpp.llama_model_has_encoder(model) or llama_cpp.llama_model_is_diffusion(model):
            raise InputError(f"{self.path} does not write text token by token: choose a decoder-only model.")
        return model

    def _open_context(self, threads: int, kernels: Kernels | None, repack: bool) -> llama_cpp.llama_context_p:
        params = llama_cpp.llama_context_default_params()
        # llama.cpp clamps its batch to the context, so that is never smaller than the batch.
        params.n_batch = params.n_ubatch = max(self._batch_size, MAX_WIDTH)
        params.n_ctx = max(self.context_size, params.n_batch)
        params.n_outputs_max = MAX_WIDTH
        if self.can_branch:  # A recurrent model would keep a whole state for each sequence.
            params.kv_unified, params.n_seq_max = True, SEQUENCES
        params.n_threads = params.n_threads_batch = threads
        params.swa_full = True  # Or a rollback could need cells that the window has already dropped.
        params.no_perf = True
        if kernels:
            # More than the weights, for padding. Only what is used is taken.
            room = repack * (llama_cpp.llama_model_size(self._model) * 9 // 8 + 2**24)
            self._workspace = self._resources.enter_context(closing(Workspace(kernels, threads, room)))
            params.cb_eval = ctypes.cast(kernels.hook, llama_cpp.ggml_backend_sched_eval_callback)
            params.cb_eval_user_data = self._workspace.pointer
        with library.slow_call(self._unloadable("its shapes failed a consistency check")):
            context: llama_cpp.llama_context_p | None = llama_cpp.llama_init_from_model(self._model, params)
            if context:
                self._resources.callback(llama_cpp.llama_free, context)
        if not context:
            raise self._no_room(library.take_error())
        return context

    def _unloadable(self, reason: str) -> InputError:
        return InputError(
            f"llama.cpp cannot load {self.path} ({reason}): download it again, or choose another model."
        )

    def _no_room(self, reason: str) -> RunError:
        return RunError(
            f"llama.cpp cannot fit {self.path.name} with a context of {self.context_size:,} ({reason}): "
            "lower --ctx-size or --gpu-layers."
        )


def _disk_reads() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_majflt
