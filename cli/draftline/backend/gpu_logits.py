"""Leaves a pass's logits on the GPU, and copies only the rows that are used.

A row is half a megabyte, and most rows of a tree follow a token that is rejected. llama.cpp copies them all,
and has no setting for that. So the function that it copies with is replaced in its backend's private table.
"""

import ctypes
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from ctypes import CFUNCTYPE, c_size_t, c_void_p

import numpy as np

from draftline.backend import devices, library
from draftline.decoding.model import Logits

# Counted in pointers from the start of ggml's structs for a device and for a backend.
_INIT_BACKEND, _GET_TENSOR_ASYNC = 5, 4
_Init = CFUNCTYPE(c_void_p, c_void_p, c_void_p)
_GetAsync = CFUNCTYPE(None, c_void_p, c_void_p, c_void_p, c_size_t, c_size_t)
_Get = CFUNCTYPE(None, c_void_p, c_void_p, c_size_t, c_size_t)


class GpuLogits:
    """For one context. Its logits stay where they are until its next pass."""

    def __init__(self, vocab_size: int) -> None:
        self._vocab_size, self._row_bytes = vocab_size, 4 * vocab_size
        self._get_now = _Get(("ggml_backend_tensor_get", library.ggml()))
        self._ours = _GetAsync(self._intercept)
        self._awaited_bytes = self._backend = self._tensor = self._host = 0

    @contextmanager
    def adopting(self, device: devices.Device) -> Iterator[None]:
        """Takes over the backend that is made for `device` inside the block."""

        def init(*arguments: int) -> int | None:
            backend: int | None = _Init(usual or 0)(*arguments)
            if backend and (get := _table(backend)[_GET_TENSOR_ASYNC]):
                self._backend, self._get_later = backend, _GetAsync(get)
                _table(backend)[_GET_TENSOR_ASYNC] = ctypes.cast(self._ours, c_void_p)
            return backend

        table, ours = _table(device.handle), _Init(init)
        with devices.registry_lock:
            usual, table[_INIT_BACKEND] = table[_INIT_BACKEND], ctypes.cast(ours, c_void_p)
            try:
                yield
            finally:
                table[_INIT_BACKEND] = usual

    @contextmanager
    def withheld(self, rows: int) -> Iterator[None]:
        """If a pass in the block would copy that many rows in one piece, it does not."""
        self._awaited_bytes, self._tensor = rows * self._row_bytes, 0
        try:
            yield
        finally:
            self._awaited_bytes = 0

    @property
    def were_withheld(self) -> bool:
        return bool(self._tensor)

    def on_host(self, rows: int) -> Logits:
        """Returns the array that `copy` fills. It is llama.cpp's own, which a GPU can write to directly."""
        floats = (ctypes.c_float * (rows * self._vocab_size)).from_address(self._host)
        return np.ndarray((rows, self._vocab_size), np.float32, memoryview(floats))

    def copy(self, targets: Sequence[int], sources: Sequence[int], *, wait: bool) -> None:
        """Copies row `sources[n]` to row n of the host's array, for each n in `targets`.

        Without `wait`, the copies are queued behind the pass, and have arrived once that has been waited for.
        """
        first, size = 0, self._row_bytes
        for end, row in enumerate(targets, 1):
            if end < len(targets) and targets[end] == row + 1 and sources[row + 1] == sources[row] + 1:
                continue
            where = self._host + targets[first] * size, sources[targets[first]] * size, (end - first) * size
            if wait:
                self._get_now(self._tensor, *where)
            else:
                self._get_later(self._backend, self._tensor, *where)
            first = end

    def _intercept(self, backend: int, tensor: int, host: int, offset: int, size: int) -> None:
        if self._awaited_bytes and size == self._awaited_bytes and _columns(tensor) == self._vocab_size:
            self._tensor, self._host, self._awaited_bytes = tensor, host, 0
        else:
            self._get_later(backend, tensor, host, offset, size)


def _table(struct: int) -> "ctypes.Array[c_void_p]":
    return (c_void_p * 8).from_address(struct)


def _columns(tensor: int) -> int:
    """A tensor starts with its type, its buffer and its shape."""
    return ctypes.c_int64.from_address(tensor + 16).value
