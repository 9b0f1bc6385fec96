"""A worker's llama.cpp processes.

Each serves one client at a time, so a crash takes only that client along.
"""

import json
import queue
import socket
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from draftline.errors import InputError, RunError

_START_SECONDS = 30
_HANDOVER_SECONDS = 0.25
"""How long to wait for an idle server.

llama.cpp's own client reconnects for each query, before its last server is seen to be free.
"""


class Lent(NamedTuple):
    """A device that a server lends."""

    label: str
    free: int
    is_cpu: bool


class Options(NamedTuple):
    threads: int | None
    kernels: str
    cache: str | None
    """The folder in which weights are cached."""
    verbose: bool


class Server:
    """It runs `commands/worker_server.py`, on a loopback port of its own, and ends when this process does."""

    def __init__(self, options: Options) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "draftline.commands.worker_server"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,  # Out of the reach of Ctrl-C.
        )
        assert self._process.stdin
        assert self._process.stdout
        with suppress(BrokenPipeError):
            print(json.dumps(options), file=self._process.stdin, flush=True)
        answer = json.loads(
            self._process.stdout.readline() or '{"error": "llama.cpp did not start: try -v."}'
        )
        if "error" in answer:
            self.close()
            kind = InputError if answer.get("status") == InputError.exit_status else RunError
            raise kind(answer["error"])
        self._port: int = answer["port"]
        self.devices = [Lent(*device) for device in answer["devices"]]

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def connect(self) -> socket.socket:
        """Connects with retries, as the server reports its port a moment before it listens there."""
        deadline = time.monotonic() + _START_SECONDS
        while self.is_alive and time.monotonic() < deadline:
            with suppress(ConnectionRefusedError):
                return socket.create_connection(("127.0.0.1", self._port))
            time.sleep(0.01)
        raise RunError("llama.cpp's server did not begin to listen: start the worker again with -v.")

    def close(self) -> None:
        with suppress(BrokenPipeError), self._process:
            self._process.kill()


class Servers:
    """A pool of servers, which keeps one idle for the next client."""

    def __init__(self, options: Options) -> None:
        self._start = partial(Server, options)
        self._idle: queue.Queue[Server] = queue.Queue(1)
        self._idle.put(first := self._start())
        self.devices, self.cache = first.devices, Path(options.cache) if options.cache else None

    def take(self) -> Server:
        with suppress(queue.Empty):
            if (server := self._idle.get(timeout=_HANDOVER_SECONDS)).is_alive:
                return server
            server.close()
        return self._start()

    def give_back(self, server: Server) -> None:
        try:
            self._idle.put_nowait(server)
        except queue.Full:
            server.close()
