"""The background process: it accepts commands on the socket that is its standard input, until it is idle."""

import os
import select
import socket
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from draftline import hasten_imports
from draftline.storage import records, sockets
from draftline.warm import identity
from draftline.warm.visit import Visit

if TYPE_CHECKING:
    from draftline.engine.pool import ModelPool

_TICK_SECONDS = 0.25
_FIRST_VISIT_SECONDS = 2.0
_SWITCH_SECONDS = 0.0005
"""The engine loop lets go of the GIL often, and waits this long for it while a long prompt is prepared."""


class Host:
    def __init__(self, listener: socket.socket) -> None:
        self._listener, self._path = listener, Path(listener.getsockname())
        self._own_socket = records.file_identity(self._path)[:2]
        self._pool: ModelPool | None = None
        self._making_pool = threading.Lock()

    def pool(self) -> "ModelPool":
        """The first visitor makes it, so that it gets signs of life during the slow imports."""
        with self._making_pool:
            from draftline.engine.pool import ModelPool

            # A deleted file takes room on the disk for as long as it is loaded.
            self._pool = self._pool or ModelPool(
                is_outdated=lambda wanted: wanted.is_stale or not self._is_reachable
            )
            return self._pool

    def run(self) -> NoReturn:
        visits: list[threading.Thread] = []
        waits_until = time.monotonic() + _FIRST_VISIT_SECONDS
        while True:
            if select.select([self._listener], [], [], _TICK_SECONDS)[0]:
                visit = Visit(self._listener.accept()[0], self.pool, self.end)
                visits.append(threading.Thread(target=visit.run, daemon=True))
                visits[-1].start()
                waits_until = 0.0
                continue
            visits = [visit for visit in visits if visit.is_alive()]
            if not (visits or (self._pool and self._pool.entries) or time.monotonic() < waits_until):
                self.end()

    def end(self) -> NoReturn:
        """A command that is being answered goes on by itself."""
        with suppress(OSError, sockets.LostError), sockets.folder_locked(self._path.parent):
            if self._is_reachable:
                self._path.unlink()
                self._path.with_suffix(".pid").unlink()
        os._exit(0)

    @property
    def _is_reachable(self) -> bool:
        return records.file_identity(self._path)[:2] == self._own_socket


def main() -> None:
    if identity.of_code() == sys.argv[1]:  # Python may have found another copy than the command's.
        hasten_imports()
        sys.setswitchinterval(_SWITCH_SECONDS)
        listener = socket.socket(fileno=os.dup(0))
        os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
        Host(listener).run()


if __name__ == "__main__":
    main()
