"""llama.cpp's RPC server."""

import ctypes
import os
from collections.abc import Callable, Sequence
from ctypes import c_char_p, c_size_t, c_void_p

from draftline.backend import devices
from draftline.backend.devices import Device

# Where ggml keeps two functions, counted in pointers from the start of a device and of a backend. A server
# has no `cb_eval`, so this is the only way in for our kernels: one more reason for the exact pin.
_INIT_BACKEND_AT, _GRAPH_COMPUTE_AT = 5, 13
_InitBackend = ctypes.CFUNCTYPE(c_void_p, c_void_p, c_char_p)

Wrap = Callable[[int], int]
"""Given the address of a backend's `graph_compute`, returns that of the function to call in its place."""


def serve(lent: Sequence[Device], port: int, threads: int, cache: str | None, wrap: Wrap | None) -> None:
    """Serves `lent` on loopback, one client after another, and returns only if it cannot listen.

    `wrap` installs our kernels, so the first device must then be a CPU.
    """
    if wrap:
        of_device = ctypes.cast(lent[0].handle, ctypes.POINTER(c_void_p))
        usual = _InitBackend(of_device[_INIT_BACKEND_AT])

        def init_backend(device: int, options: bytes | None) -> int:
            of_backend = ctypes.cast(backend := usual(device, options), ctypes.POINTER(c_void_p))
            of_backend[_GRAPH_COMPUTE_AT] = wrap(of_backend[_GRAPH_COMPUTE_AT])
            return int(backend)

        of_device[_INIT_BACKEND_AT] = ctypes.cast(_kept := _InitBackend(init_backend), c_void_p)
    handles = (c_void_p * len(lent))(*(one.handle for one in lent))
    start = devices.rpc_function("start_server", None, c_char_p, c_char_p, c_size_t, c_size_t, c_void_p)
    start(f"127.0.0.1:{port}".encode(), cache and os.fsencode(cache), threads, len(lent), handles)
