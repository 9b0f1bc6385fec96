"""Load the kernels, building and testing them first if this machine has not yet."""

import ctypes
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from draftline import folders
from draftline.backend import library
from draftline.backend.kernels import build
from draftline.backend.kernels.build import UnavailableError
from draftline.errors import brief
from draftline.reporting import Reporter

__all__ = ["FORMATS", "Kernels", "UnavailableError", "load"]

FORMATS = ("Q8_0", "Q6_K", "Q5_K", "Q5_1", "Q5_0", "Q4_K", "Q4_0")
"""The weight formats that the matrix kernel covers."""


class Kernels:
    """The compiled library. See hook.c for how it enters llama.cpp's graphs."""

    def __init__(self, path: Path) -> None:
        library.start()
        library.ggml()
        self._library = ctypes.CDLL(str(path))
        self._library.dl_open.restype = ctypes.c_void_p
        self._library.dl_close.argtypes = [ctypes.c_void_p]
        self._library.dl_taken.argtypes = [ctypes.c_void_p]
        self._library.dl_taken.restype = ctypes.c_int64
        self._library.dl_read.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
        self.hook = ctypes.cast(self._library.dl_hook, ctypes.c_void_p)

    @contextmanager
    def workspace(self, threads: int) -> Iterator[int]:
        """The hook's argument. Each context needs its own, for as long as it lives."""
        pointer = self._library.dl_open(threads)
        if not pointer:
            raise MemoryError
        try:
            yield pointer
        finally:
            self._library.dl_close(pointer)

    def nodes_taken(self, workspace: int) -> int:
        """How many graph nodes the hook has taken over so far."""
        return int(self._library.dl_taken(workspace))

    def read(self, data: NDArray[np.uint8], streams: int) -> int:
        """Just read nearly all of `data`, in several streams at once. Returns how many bytes that was."""
        stretch = ((len(data) // 64 // streams - 1) | 1) * 64  # Odd, to fall in different cache sets.
        self._library.dl_read(data.ctypes.data, max(stretch, 0), streams)
        return max(stretch, 0) * streams


def load(reporter: Reporter) -> Kernels:
    build.check_machine()
    cached = folders.cache("kernels") / f"{build.fingerprint()}.so"
    with suppress(OSError, AttributeError):  # Absent or damaged: build it.
        return Kernels(cached)
    with reporter.progress("Building the CPU kernels"):
        # A cache folder that is read-only, or forbids running code, only costs a build each run.
        with suppress(OSError):
            cached.parent.mkdir(parents=True, exist_ok=True)
            return _build(cached)
        try:
            return _build(None)
        except OSError as error:
            raise UnavailableError(
                f"draftline's kernels could not be saved and loaded ({brief(error)})",
                "set XDG_CACHE_HOME to a folder that you can write to",
            ) from error


def _build(keep_as: Path | None) -> Kernels:
    with tempfile.TemporaryDirectory(dir=keep_as and keep_as.parent) as folder:
        fresh = Path(folder) / "kernels.so"
        build.compile_to(fresh)
        kernels = Kernels(fresh)
        # In a child process, so that even a crash is only a failed test.
        test = [sys.executable, "-P", "-m", f"{__package__}.selftest", str(fresh)]
        build.run_step(test, "they failed their self-test", "please report this, and use --kernels off")
        if keep_as:
            with fresh.open("rb") as file:
                os.fsync(file.fileno())
            fresh.replace(keep_as)
        return kernels
