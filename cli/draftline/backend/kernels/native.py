"""Binds the compiled kernels, and the state that they keep for each model and each llama.cpp context."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from ctypes import c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from draftline.backend import library

# For each function, its result and then its arguments.
_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "dl_copies_new": (c_void_p, c_size_t, ctypes.c_double, c_size_t),
    "dl_stream_again": (None, c_void_p),
    "dl_copies_free": (None, c_void_p),
    "dl_open": (c_void_p, c_int, c_void_p),
    "dl_close": (None, c_void_p),
    "dl_begin_pass": (None, c_void_p, c_int64, c_void_p, c_void_p),
    "dl_adopt": (None, c_void_p),
    "dl_watch": (None, c_void_p, c_void_p),
    "dl_nodes_left": (c_int64, c_void_p),
    "dl_taken": (c_int64, c_void_p),
    "dl_left": (c_char_p, c_void_p),
    "dl_skip": (None, c_void_p, c_void_p, c_int64),
    "dl_survey": (None, c_void_p),
    "dl_shortlist": (c_bool, c_void_p, c_int64, c_int64, c_void_p, c_int64),
    "dl_read": (None, c_void_p, c_size_t, c_int),
    "dl_multiply": (c_int64, c_int64),
    "dl_instruction_set": (c_char_p,),
}


class Streaming(NamedTuple):
    """How to read from disk a model that does not fit in memory."""

    resident: float
    """The share of its matrices that stays in memory."""
    ahead: int
    """How many bytes of the other matrices are read ahead of their use."""


class Tally(NamedTuple):
    barriers: int
    seconds: list[float]
    """Each thread's CPU time in our stages, if none helps another."""
    longest: float
    """The sum, over those stages, of the slowest thread's time."""


class Kernels:
    """One build of the kernels. See backend.c for how they enter llama.cpp's graphs."""

    def __init__(self, path: Path, fingerprint: str = "") -> None:
        library.start()
        self.fingerprint = fingerprint
        """Identifies the build. Timings of these kernels are cached under it."""
        self.functions = ctypes.CDLL(str(path))
        for name, (result, *arguments) in _FUNCTIONS.items():
            function = getattr(self.functions, name)
            function.restype, function.argtypes = result, arguments
        self.instruction_set: str = self.functions.dl_instruction_set().decode()

    def read(self, data: NDArray[np.uint8], streams: int) -> int:
        """Reads nearly all of `data` in several streams, to time memory. Returns the number of bytes read."""
        stretch = ((len(data) // 64 // streams - 1) | 1) * 64  # Odd, to fall in different cache sets.
        self.functions.dl_read(data.ctypes.data, max(stretch, 0), streams)
        return max(stretch, 0) * streams

    def multiply(self, rounds: int) -> int:
        """Multiplies and adds bytes at this set's peak rate, to time it. Returns the number of products."""
        return int(self.functions.dl_multiply(rounds))


class PackedWeights:
    """A copy of one model's weights in the order that is fastest: see packing.h.

    Each part is copied when it is first used. All of the model's contexts share the copy.
    """

    def __init__(self, kernels: Kernels, most_bytes: int, streaming: Streaming | None) -> None:
        self.kernels = kernels
        self.pointer: int | None = kernels.functions.dl_copies_new(most_bytes, *streaming or (1, 0))

    def read_ahead(self) -> None:
        """Starts to read from disk what the next pass will need. It is called between passes."""
        self.kernels.functions.dl_stream_again(self.pointer)

    def close(self) -> None:
        self.kernels.functions.dl_copies_free(self.pointer)


class Workspace:
    """The kernels' state for one of ggml's CPU backends. It must outlive that backend."""

    def __init__(self, kernels: Kernels, most_threads: int, copies: int | None = None) -> None:
        self._functions = kernels.functions
        self.pointer: int = self._functions.dl_open(most_threads, copies)
        if not self.pointer:
            raise MemoryError

    def close(self) -> None:
        self._functions.dl_close(self.pointer)

    def begin_pass(self, tokens: int, positions: object, owners: object) -> None:
        """Two C arrays give each token's position, and the slot that it belongs to."""
        self._functions.dl_begin_pass(self.pointer, tokens, positions, owners)

    @contextmanager
    def adopting(self) -> Iterator[None]:
        """The CPU backend that this thread makes in the block runs on the kernels."""
        self._functions.dl_adopt(self.pointer)
        try:
            yield
        finally:
            self._functions.dl_adopt(None)

    def watch(self, run: Callable[[], object], threads: int) -> Tally:
        """Counts the barriers of the passes in `run`, and times each thread between them."""
        seconds, left = np.zeros(threads + 2), self._functions.dl_nodes_left(self.pointer)
        self._functions.dl_watch(self.pointer, seconds.ctypes.data)
        try:
            run()
        finally:
            self._functions.dl_watch(self.pointer, None)
        *each, longest, barriers = seconds.tolist()
        return Tally(int(barriers) + self._functions.dl_nodes_left(self.pointer) - left, each, longest)

    @property
    def nodes_taken(self) -> int:
        return int(self._functions.dl_taken(self.pointer))

    @property
    def node_left(self) -> str:
        """The first node left to llama.cpp whose result may depend on a pass's width, or an empty string."""
        return str(self._functions.dl_left(self.pointer).decode(errors="replace"))

    def survey(self) -> None:
        """From now on, look at the nodes of each pass and compute none of them."""
        self._functions.dl_survey(self.pointer)

    def skip(self, layers: Sequence[int]) -> None:
        """From now on, the products of these layers give zeros, and do not read their weights."""
        self._functions.dl_skip(self.pointer, (ctypes.c_int32 * len(layers))(*layers), len(layers))

    def shortlist(self, all_rows: int, capacity: int, rows: NDArray[np.int32]) -> None:
        """Computes only `rows` of the output, or all if it is empty. The two sizes must never change."""
        self._functions.dl_shortlist(self.pointer, all_rows, capacity, rows.ctypes.data, len(rows))
