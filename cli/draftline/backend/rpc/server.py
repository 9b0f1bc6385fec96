"""Runs llama.cpp's RPC server on a loopback port, with our kernels in it, as a child process of a worker.

It reads its pickled options, and writes either its port and devices or an error.
"""

import ctypes
import os
import pickle
import socket
import sys
import threading
from ctypes import c_char_p, c_void_p

from draftline.backend import devices, library
from draftline.backend.kernels import loader
from draftline.backend.kernels.errors import UnavailableError
from draftline.backend.kernels.native import Workspace
from draftline.backend.rpc.pool import Lent, Options
from draftline.backend.threads import default_threads
from draftline.errors import DraftlineError, InputError

# Where ggml keeps two functions, counted in pointers from the start of a device and of a backend. A server
# has no `cb_eval`, so this is the only way in for our kernels: one more reason for the exact pin.
_INIT_BACKEND_AT, _GRAPH_COMPUTE_AT = 5, 13
_InitBackend = ctypes.CFUNCTYPE(c_void_p, c_void_p, c_char_p)


def _serve(options: Options) -> None:
    """Serves one client after another, and returns only if it cannot listen."""
    library.echo_log(options.verbose)
    devices.require_rpc()
    lent, threads = (gpus := devices.local_gpus()) or [devices.cpu()], options.threads or default_threads()
    if gpus and options.kernels == "on":
        raise InputError("--kernels on cannot be met, as this worker lends its GPU and not its CPU: drop it.")
    hook = None if gpus or options.kernels == "off" else _install_kernels(lent[0].handle, threads, options)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    about = [Lent(one.label + " on draftline's kernels" * bool(hook), one.free, not gpus) for one in lent]
    os.write(1, pickle.dumps((port, about)))
    os.dup2(2, 1)  # Nobody reads any more of it.
    handles = (c_void_p * len(lent))(*(one.handle for one in lent))
    cache = options.cache and os.fsencode(options.cache)
    library.call("backend_rpc_start_server", f"127.0.0.1:{port}".encode(), cache, threads, len(lent), handles)


def _install_kernels(cpu: int, threads: int, options: Options) -> object:
    """Puts our kernels into each new backend of `cpu`. Returns a callback that must be kept, or None."""
    reporter = options.new_reporter()
    try:
        workspace = Workspace(loader.load(reporter), threads)
    except UnavailableError as error:
        if options.kernels == "on":
            raise InputError(f"--kernels on cannot be met, as {error.cause}: {error.fix}.") from None
        reporter.note(f"This worker runs on llama.cpp's own CPU kernels, as {error.cause}: {error.fix}.")
        return None
    of_device = ctypes.cast(cpu, ctypes.POINTER(c_void_p))
    usual = _InitBackend(of_device[_INIT_BACKEND_AT])

    def init_backend(device: int, parameters: bytes | None) -> int:
        of_backend = ctypes.cast(backend := usual(device, parameters), ctypes.POINTER(c_void_p))
        of_backend[_GRAPH_COMPUTE_AT] = workspace.wrap(of_backend[_GRAPH_COMPUTE_AT])
        return int(backend)

    of_device[_INIT_BACKEND_AT] = ctypes.cast(callback := _InitBackend(init_backend), c_void_p)
    return callback


def _end_with_parent() -> None:
    os.read(0, 1)
    os._exit(0)


if __name__ == "__main__":
    given = pickle.load(sys.stdin.buffer)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        _serve(given)
    except DraftlineError as error:
        os.write(1, pickle.dumps(error))
