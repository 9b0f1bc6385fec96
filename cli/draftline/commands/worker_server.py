"""One llama.cpp server of `draftline worker`, as the process that `rpc/servers.py` starts.

Its one line of input has its options, and its one line of output its port and devices, both in JSON.
"""

import json
import os
import socket
import sys
import threading
from typing import TYPE_CHECKING

from draftline.backend.rpc.servers import Lent, Options
from draftline.commands.terminal.reporter import TerminalReporter
from draftline.errors import DraftlineError, InputError

if TYPE_CHECKING:
    from draftline.backend.rpc_server import Wrap


def _serve(options: Options) -> None:
    from draftline.backend import devices, library, rpc_server
    from draftline.backend.threads import default_threads

    library.echo_log(options.verbose)
    devices.require_rpc()
    lent, threads = (gpus := devices.local_gpus()) or [devices.cpu()], options.threads or default_threads()
    if gpus and options.kernels == "on":
        raise InputError("--kernels on cannot be met, as this worker lends its GPU and not its CPU: drop it.")
    wrap = None if gpus or options.kernels == "off" else _our_kernels(threads, options)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    about = [Lent(one.label + " on draftline's kernels" * bool(wrap), one.free, not gpus) for one in lent]
    print(json.dumps({"port": port, "devices": about}), flush=True)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # Nobody reads any more of it.
    rpc_server.serve(lent, port, threads, options.cache, wrap)
    os._exit(1)


def _our_kernels(threads: int, options: Options) -> "Wrap | None":
    from draftline.backend.kernels import loader
    from draftline.backend.kernels.errors import UnavailableError
    from draftline.backend.kernels.native import Workspace

    reporter = TerminalReporter()
    try:
        return Workspace(loader.load(reporter), threads).wrap
    except UnavailableError as error:
        if options.kernels == "on":
            raise InputError(f"--kernels on cannot be met, as {error.cause}: {error.fix}.") from None
        reporter.note(f"This worker runs on llama.cpp's own CPU kernels, as {error.cause}: {error.fix}.")
        return None


def _end_with_parent() -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    os._exit(0)


if __name__ == "__main__":
    given = Options(*json.loads(sys.stdin.readline()))
    threading.Thread(target=_end_with_parent, daemon=True).start()
    try:
        _serve(given)
    except DraftlineError as error:
        print(json.dumps({"error": str(error), "status": error.exit_status}))
