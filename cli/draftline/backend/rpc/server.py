"""Runs llama.cpp's RPC server on a loopback port, with our kernels in it, as a child process of a worker.

It reads its pickled options, and writes either its port and devices or an error.
"""

import os
import pickle
import socket
import sys
import threading
from contextlib import nullcontext
from ctypes import c_void_p

from draftline.backend import devices, library
from draftline.backend.kernels import loader
from draftline.backend.kernels.errors import UnavailableError
from draftline.backend.kernels.native import Workspace
from draftline.backend.rpc.pool import Lent, Options
from draftline.backend.threads import default_threads
from draftline.errors import DraftlineError, InputError


def _serve(options: Options) -> None:
    """Serves one client after another, and returns only if it cannot listen."""
    library.echo_log(options.verbose)
    devices.require_rpc()
    lent, threads = (gpus := devices.local_gpus()) or [devices.cpu()], options.threads or default_threads()
    if gpus and options.kernels == "on":
        raise InputError("--kernels on cannot be met, as this worker lends its GPU and not its CPU: drop it.")
    workspace = None if gpus or options.kernels == "off" else _workspace(threads, options)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    about = [
        Lent(one.label + " on draftline's kernels" * bool(workspace), one.free, not gpus) for one in lent
    ]
    os.write(1, pickle.dumps((port, about)))
    os.dup2(2, 1)  # Nobody reads any more of it.
    handles = (c_void_p * len(lent))(*(one.handle for one in lent))
    cache = options.cache and os.fsencode(options.cache)
    with workspace.adopting() if workspace else nullcontext():
        library.call(
            "backend_rpc_start_server", f"127.0.0.1:{port}".encode(), cache, threads, len(lent), handles
        )


def _workspace(threads: int, options: Options) -> Workspace | None:
    reporter = options.new_reporter()
    try:
        return Workspace(loader.load(reporter), threads)
    except UnavailableError as error:
        if options.kernels == "on":
            raise InputError(f"--kernels on cannot be met, as {error.cause}: {error.fix}.") from None
        reporter.note(f"This worker runs on llama.cpp's own CPU kernels, as {error.cause}: {error.fix}.")
        return None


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
