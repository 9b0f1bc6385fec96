"""Starts and keeps a worker's llama.cpp servers. Each has one client, so a crash takes only that one."""

import pickle
import queue
import socket
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from subprocess import PIPE, Popen
from typing import NamedTuple

from draftline.errors import DraftlineError, RunError
from draftline.reporting import Reporter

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
    cache: Path | None
    """The folder in which weights are cached."""
    verbose: bool
    new_reporter: Callable[[], Reporter]


class Server:
    """A process that runs `server.py`, on a loopback port of its own, and ends when this process does."""

    def __init__(self, options: Options) -> None:
        command = [sys.executable, "-P", "-m", f"{__package__}.server"]
        # In a session of its own, it is out of the reach of Ctrl-C.
        self._process = Popen(command, stdin=PIPE, stdout=PIPE, start_new_session=True)
        assert self._process.stdin
        assert self._process.stdout
        try:
            pickle.dump(options, self._process.stdin)
            self._process.stdin.flush()
            answer = pickle.load(self._process.stdout)
        except (BrokenPipeError, EOFError, pickle.UnpicklingError):
            answer = RunError("llama.cpp did not start: try -v.")
        if isinstance(answer, DraftlineError):
            self.close()
            raise answer
        self._port, self.devices = answer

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


class Pool:
    """It keeps one server idle for the next client."""

    def __init__(self, options: Options) -> None:
        self.options = options
        self._idle: queue.Queue[Server] = queue.Queue(1)
        self._idle.put(first := Server(options))
        self.devices: list[Lent] = first.devices

    def take(self) -> Server:
        with suppress(queue.Empty):
            if (server := self._idle.get(timeout=_HANDOVER_SECONDS)).is_alive:
                return server
            server.close()
        return Server(self.options)

    def give_back(self, server: Server) -> None:
        try:
            self._idle.put_nowait(server)
        except queue.Full:
            server.close()
