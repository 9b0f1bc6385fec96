"""Turns tokens into one vector, with an embedding model."""

from contextlib import closing
from pathlib import Path

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from draftline.backend import library
from draftline.backend.batch import Batch
from draftline.backend.devices import Offload
from draftline.backend.sequences import Place
from draftline.backend.weights import Weights
from draftline.decoding.model import Read
from draftline.errors import InputError, RunError

LONGEST = 2048
"""A text is read in one pass, whose working memory grows with the square of its length."""


class Embedder:
    """Only one thread at a time may use it."""

    def __init__(self, path: Path, context_size: int, threads: int, offload: Offload) -> None:
        self._weights = weights = Weights(path, kernels=None, offload=offload)
        self.close, self.context_size = weights.close, context_size
        self.width: int = llama_cpp.llama_model_n_embd_out(weights.handle)
        params = llama_cpp.llama_context_default_params()
        params.n_ctx = params.n_batch = params.n_ubatch = self.context_size
        params.n_threads = params.n_threads_batch = threads
        params.embeddings = params.no_perf = True
        with (
            weights.registry(),
            library.slow_call(weights.unloadable("its shapes failed a consistency check")),
        ):
            self._context = llama_cpp.llama_init_from_model(weights.handle, params)
        if not self._context:
            raise weights.unloadable(library.take_error())
        weights.resources.callback(llama_cpp.llama_free, self._context)
        self._batch = weights.resources.enter_context(closing(Batch(self._context, self.context_size)))

    def tokenize(self, text: str) -> list[int]:
        """Includes the tokens that the model expects around a text."""
        return self._weights.vocabulary.framed(text)

    def embed(self, tokens: list[int]) -> NDArray[np.float32]:
        if not all(0 <= token < self._weights.vocab_size for token in tokens):
            raise InputError(f"An id is no token of this model: use 0 to {self._weights.vocab_size - 1}.")
        self._weights.check()
        if memory := llama_cpp.llama_get_memory(self._context):
            llama_cpp.llama_memory_clear(memory, False)
        self._batch.clear()
        self._batch.add(Read(0, tokens, 0, len(tokens), ()), [Place(at, [0]) for at in range(len(tokens))])
        status = llama_cpp.llama_process(
            self._context, llama_cpp.LLAMA_PROCESS_TYPE_DECODE, self._batch.handle
        )
        if status or not (start := llama_cpp.llama_get_embeddings_seq(self._context, 0)):
            raise RunError(f"llama.cpp could not run {self._weights.path.name} (code {status}): try again.")
        return np.ctypeslib.as_array(start, (self.width,)).copy()
