"""Keeps ggml's threads alive between passes. Without OpenMP, as on a Mac, each pass would start its own."""

import ctypes
import os
import weakref

import llama_cpp

from draftline.backend.library import call, ggml

_PARAMETER_BYTES = 1024  # More than ggml's parameters take.


class ThreadPool:
    """The contexts of a pair share one, so that one model's idle threads do not spin on the other's cores.

    Only one of them may run a pass at a time.
    """

    def __init__(self, most_threads: int) -> None:
        self._most_threads, self._owner = most_threads, 0

    def attach(self, context: llama_cpp.llama_context_p) -> None:
        """Is called before each pass, as a forked process has none of its parent's threads."""
        if self._owner != os.getpid():
            parameters = ctypes.create_string_buffer(_PARAMETER_BYTES)
            call("threadpool_params_init", parameters, self._most_threads)
            self._pointer, self._owner = ctypes.c_void_p(call("threadpool_new", parameters)), os.getpid()
            weakref.finalize(self, _free, self._pointer, self._owner).atexit = False
        ggml().llama_attach_threadpool(ctypes.c_void_p(context), self._pointer, self._pointer)


def _free(pointer: ctypes.c_void_p, owner: int) -> None:
    if os.getpid() == owner:  # A forked child has no such threads to wait for.
        call("threadpool_free", pointer)
