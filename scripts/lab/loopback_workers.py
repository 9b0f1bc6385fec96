"""Workers on the loopback interface, and a proxy that stands for the network in between."""

import queue
import re
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from draftline.errors import RunError


class LoopbackWorker:
    """A real `draftline worker`, with these options."""

    def __init__(self, *options: object) -> None:
        command = [sys.executable, "-m", "draftline", "worker", "--port=0", *map(str, options)]
        self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True)
        assert self.process.stdout
        if not (found := re.search(r"127\.0\.0\.1:(\d+)", self.process.stdout.readline())):
            self.close()
            raise RunError("The worker did not start: run `draftline worker` to see why.")
        self.address, self.port = found[0], int(found[1])

    def close(self) -> None:
        with self.process:
            self.process.kill()


class Proxy:
    """Every byte arrives `delay` seconds late, in each direction."""

    def __init__(self, port: int, delay: float = 0.0) -> None:
        self.is_silent = False
        """If set, nothing more is passed on, and the connections stay open."""
        self.bytes_passed = 0
        self.watch: Callable[[], None] = lambda: None
        """Called just before each chunk is passed on."""
        self._port, self._delay = port, delay
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._sockets = [self._listener]
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self) -> None:
        for one in self._sockets:
            with suppress(OSError), one:
                one.shutdown(socket.SHUT_RDWR)

    def _accept(self) -> None:
        with suppress(OSError):
            while True:
                ends = [self._listener.accept()[0], socket.create_connection(("127.0.0.1", self._port))]
                self._sockets += ends
                for source, target in (ends, ends[::-1]):
                    target.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    on_the_way: queue.Queue[tuple[float, bytes]] = queue.Queue(256)
                    threading.Thread(target=self._read, args=(source, on_the_way), daemon=True).start()
                    threading.Thread(target=self._write, args=(target, on_the_way), daemon=True).start()

    def _read(self, source: socket.socket, on_the_way: queue.Queue[tuple[float, bytes]]) -> None:
        with suppress(OSError):
            while data := source.recv(2**20):
                on_the_way.put((time.monotonic() + self._delay, data))
        on_the_way.put((time.monotonic() + self._delay, b""))

    def _write(self, target: socket.socket, on_the_way: queue.Queue[tuple[float, bytes]]) -> None:
        with suppress(OSError):
            while True:
                due, data = on_the_way.get()
                time.sleep(max(due - time.monotonic(), 0))
                self.bytes_passed += len(data)
                self.watch()
                if self.is_silent:
                    return None
                if not data:
                    return target.shutdown(socket.SHUT_WR)
                target.sendall(data)
