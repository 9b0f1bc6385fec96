"""Starts llama.cpp, calls ggml, and takes charge of their log, their aborts and Ctrl-C in a callback."""

import ctypes
import mmap
import os
import re
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from draftline.backend.rpc.link import in_plain_words
from draftline.errors import DraftlineError, RunError, terminate

VERSION: str = llama_cpp.__version__

_LEVEL_ERROR = 4
_RAISING: list[tuple[int, Callable[[int, Any], object]]] = [
    (signal.SIGINT, signal.default_int_handler),
    (signal.SIGTERM, terminate),
    (signal.SIGHUP, terminate),
]


class _Log:
    def __init__(self) -> None:
        self.echo = False
        self.errors: deque[str] = deque(maxlen=16)
        self.blame: DraftlineError = RunError("llama.cpp failed one of its own checks: please report this.")


_log = _Log()


def folder() -> Path:
    """Returns the folder of llama.cpp's native libraries."""
    return Path(os.environ.get("LLAMA_CPP_LIB_PATH") or Path(llama_cpp.__file__).parent / "lib").resolve()


@cache
def ggml() -> ctypes.CDLL:
    """ggml's functions, which the bindings load but do not wrap. The kernels' library can then see them too.

    They are reached through libllama: a wheel holds each library under several names, and opening
    one by name could load a second copy.
    """
    return ctypes.CDLL(llama_cpp.llama_cpp._lib._name, ctypes.RTLD_GLOBAL)


@cache
def start() -> None:
    llama_cpp.llama_log_set(_on_log, ctypes.c_void_p())
    ggml().ggml_set_abort_callback(_on_abort)
    # A portable build keeps its backends in libraries of their own. Left to itself, llama.cpp would look
    # for them in the current folder too, and run whatever it found there.
    if not ggml().ggml_backend_reg_count():
        ggml().ggml_backend_load_all_from_path(os.fsencode(folder()))
    if not ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)(("ggml_backend_reg_by_name", ggml()))(b"CPU"):
        raise RunError(f"{folder()} has no backend for this CPU: install llama-cpp-python again.")
    llama_cpp.llama_backend_init()


def library_at(address: int) -> ctypes.CDLL:
    """Opens the loaded library that holds an address. It then stays loaded, even if ggml closes it."""
    found = (ctypes.c_char_p * 4)()  # A Dl_info, which starts with the library's path.
    ctypes.CDLL(None).dladdr(ctypes.c_void_p(address), found)
    return ctypes.CDLL(os.fsdecode(found[0])) if found[0] else ggml()


@cache
def _libraries() -> list[ctypes.CDLL]:
    """Returns ggml and its backends. In a portable build, libllama does not lead to those."""
    start()
    registry = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(("ggml_backend_reg_get", ggml()))
    return [ggml(), *(library_at(registry(at)) for at in range(ggml().ggml_backend_reg_count()))]


def has(name: str) -> bool:
    """Whether this build has the function `ggml_<name>`."""
    return _function(name) is not None


def _function(name: str) -> Any:
    for library in _libraries():
        with suppress(AttributeError):
            return library[f"ggml_{name}"]
    return None


def call(name: str, *arguments: object, result: Any = ctypes.c_void_p) -> Any:
    """Calls the function `ggml_<name>`. A pointer is an int, or None if it is null."""
    function = _function(name)
    function.restype = result
    # ctypes would cut an int down to 32 bits. A narrower parameter reads just its part of the register.
    return function(*(ctypes.c_int64(one) if isinstance(one, int) else one for one in arguments))


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", ctypes.c_size_t), ("mem_buffer", ctypes.c_void_p), ("no_alloc", ctypes.c_bool))


def new_context() -> int:
    """Returns a ggml context with room for a small graph, but not for its tensors' data."""
    return int(call("init", _InitParams(2**20, None, True)))


def describe_build() -> str:
    """Returns the backends, each with the features that it was compiled with."""
    return str(llama_cpp.llama_print_system_info().decode(errors="replace")).strip(" |")


def echo_log(enabled: bool) -> None:
    _log.echo = enabled


def take_error() -> str:
    """Returns the first error logged since the last call. Only the log says why a native call failed."""
    first = in_plain_words(_log.errors[0]) if _log.errors else "it gave no reason"
    _log.errors.clear()
    function, _, rest = first.partition(": ")
    return (rest if rest and function.isidentifier() else first).strip().partition("\n")[0].rstrip(".")


def is_lack_of_memory(error: str) -> bool:
    return bool(re.search(r"(?i)alloc|out ?of ?(device ?)?memory|insufficient memory", error))


@contextmanager
def slow_call(blame: DraftlineError) -> Iterator[threading.Event]:
    """Guards a native call that calls back into Python. If it fails an assertion, `blame` is reported.

    ctypes would print and swallow a KeyboardInterrupt raised in a callback, so Ctrl-C or SIGTERM only sets
    the yielded event, and is raised when the block ends.
    """
    interrupted, received = threading.Event(), []

    def defer(number: int, _frame: object) -> None:
        received.append(number)
        interrupted.set()

    in_main = threading.current_thread() is threading.main_thread()
    deferred = {number: own for number, own in _RAISING if in_main and signal.getsignal(number) is own}
    for number in deferred:
        signal.signal(number, defer)
    _log.errors.clear()
    outer, _log.blame = _log.blame, blame
    try:
        yield interrupted
    finally:
        _log.blame = outer
        for number, handler in deferred.items():
            signal.signal(number, handler)
    if received:
        signal.raise_signal(received[0])


class AbortFlag:
    """While it is set, the passes of the contexts that watch it end early. Any thread may set it."""

    def __init__(self) -> None:
        self._text = ctypes.create_string_buffer(2)

    def set(self, value: bool) -> None:
        self._text.value = b"!" if value else b""

    def watch(self, context: llama_cpp.llama_context_p) -> None:
        # ggml calls this after each node of the graph. A Python callback would cost a millisecond a pass, so
        # the flag is a string of one letter or none, and the callback is C's own strlen.
        asked = ctypes.cast(ctypes.CDLL(None).strlen, llama_cpp.ggml_abort_callback)
        llama_cpp.llama_set_abort_callback(context, asked, ctypes.cast(self._text, ctypes.c_void_p))


def _write_log(level: int, text: bytes, _: object) -> None:
    line = text.decode(errors="replace")
    if level == _LEVEL_ERROR:
        _log.errors.append(line)
    if _log.echo:
        sys.stderr.write(line)


def _report_abort(message: bytes) -> None:
    # ggml calls abort() when this returns, and no exception can cross its stack: leave in good order.
    detail = f"{message.decode(errors='replace')}\n" if _log.echo else ""
    os.write(2, f"{detail}Error: {_log.blame}\n".encode(errors="replace"))
    os._exit(_log.blame.exit_status)


_on_log = llama_cpp.llama_log_callback(_write_log)
_on_abort = ctypes.CFUNCTYPE(None, ctypes.c_char_p)(_report_abort)


def release_zeros(zeros: NDArray[np.float32]) -> None:
    """Gives the pages of an all-zero array back to Linux, which supplies new zeros on the next touch."""
    if sys.platform == "linux":
        skipped = -zeros.ctypes.data % mmap.PAGESIZE
        length = max(zeros.nbytes - skipped, 0) // mmap.PAGESIZE * mmap.PAGESIZE
        start = ctypes.c_void_p(zeros.ctypes.data + skipped)
        ctypes.CDLL(None).madvise(start, ctypes.c_size_t(length), mmap.MADV_DONTNEED)
