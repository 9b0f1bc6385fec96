"""Fetches and loads an embedding model, and turns texts into vectors with it."""

import threading
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from draftline.backend.embedder import LONGEST, Embedder
from draftline.backend.threads import default_threads
from draftline.errors import InputError, RunError
from draftline.models import disk, sources
from draftline.models.header import read_header
from draftline.placement.placer import whole_on_a_gpu
from draftline.reporting import Reporter
from draftline.settings.schema import Settings
from draftline.text.messages import check_text

_QUANTS = ("F16", "Q8_0")
_POOLINGS = (1, 2, 3)
"""GGUF's numbers for the mean of the tokens, the first one and the last one."""


class Embedded(NamedTuple):
    vector: NDArray[np.float32]
    """Its length is 1."""
    tokens: int
    is_cut: bool


class Embeddings:
    """Any thread may use it. Texts take turns."""

    def __init__(self, spec: str, settings: Settings, reporter: Reporter) -> None:
        source = sources.find(spec, _QUANTS, offline=settings.offline)
        disk.check_room(source.needs(reporter))
        header = read_header(source.fetch(reporter))
        if header.number("pooling_type") not in _POOLINGS:
            raise InputError(
                f"{spec} is no embedding model: give --embedding-model one such as "
                "sentence-transformers/all-MiniLM-L6-v2."
            )
        self.name, self._lock = header.path.stem, threading.Lock()
        context = min(header.number("context_length") or LONGEST, LONGEST)
        offload = whole_on_a_gpu(header, context, settings)
        self._model = Embedder(header.path, context, settings.threads or default_threads(), offload)
        self.context_size, self.width = self._model.context_size, self._model.width

    def embed(
        self, text: str | Sequence[int], *, may_cut: bool = False, width: int | None = None
    ) -> Embedded:
        """With `may_cut`, a text that is too long loses its end. `width` keeps only the first numbers."""
        with self._lock:
            if not self._model.close.alive:
                raise RunError("The embedding model is closed: start again.")
            if isinstance(text, str):
                check_text(text)
            tokens = self._model.tokenize(text) if isinstance(text, str) else [*text]
            if not tokens:
                raise InputError("A text makes no tokens with this model: leave it out.")
            if (is_cut := len(tokens) > self.context_size) and not may_cut:
                raise InputError(
                    f"A text has {len(tokens):,} tokens, and the model reads {self.context_size:,}: split it."
                )
            tokens = tokens[:-1][: self.context_size - 1] + tokens[-1:]
            vector = self._model.embed(tokens)[:width]
        return Embedded(vector / (np.linalg.norm(vector) or 1), len(tokens), is_cut)

    def close(self) -> None:
        with self._lock:
            self._model.close()
