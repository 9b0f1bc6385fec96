"""Finds this user's background processes, which keep models warm, and exchanges messages with them.

Each has a Unix socket, and a file with its process id, in a folder that only the user can enter. That is what
makes it safe to send pickles. Every version must understand the messages of `ask_all`, so those hold only
Python's own types.
"""

import fcntl
import io
import os
import pickle
import select
import signal
import socket
import stat
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

PATIENCE_SECONDS = 5.0
"""A process that is at work says so several times a second. After this much silence, it counts as hung."""
_LONGEST_FOLDER = 64
"""A socket's whole path must fit in 104 bytes."""


class LostError(Exception):
    """A background process cannot be used. The message is a clause that says why."""


class HungError(LostError):
    pass


class Channel:
    """One connection. A message is a tuple whose first item names its kind. Only a command gives `path`."""

    def __init__(self, connection: socket.socket, path: Path | None = None) -> None:
        self._connection, self._path = connection, path
        # The background process reads nothing ahead, so that `has_news` sees every message.
        self._reader = io.BufferedReader(connection.makefile("rb", 0), 2**16 if path else 1)
        self.has_heard = False

    @property
    def has_news(self) -> bool:
        """Whether the other side has sent something, or has gone."""
        with suppress(OSError, ValueError):
            return bool(select.select([self._connection], [], [], 0)[0])
        return True

    def send(self, *message: object) -> None:
        with self._watched():
            self._connection.sendall(pickle.dumps(message, protocol=5))

    def receive(self) -> tuple[Any, ...]:
        """Returns the next message that is more than a sign of life."""
        with self._watched():
            while (message := tuple(pickle.load(self._reader)))[0] == "alive":
                self.has_heard = True
        return message

    def send_mark(self, mark: bytes) -> None:
        with self._watched():
            self._connection.sendall(b"\n%b\n" % mark)

    def skip_to(self, mark: bytes) -> None:
        """Drops everything up to a mark. That works even if Ctrl-C has left a message half read."""
        with self._watched():
            if mark + b"\n" not in self._reader:
                raise EOFError

    def close(self) -> None:
        self._reader.close()
        self._connection.close()

    @contextmanager
    def _watched(self) -> Iterator[None]:
        try:
            yield
        except TimeoutError:
            raise _end_hung(self._path) from None
        except (OSError, EOFError, pickle.UnpicklingError):
            raise LostError("it has ended") from None


def folder() -> Path:
    """Returns the folder of the sockets, which may not exist yet."""
    for variable, name in (("XDG_RUNTIME_DIR", "draftline"), ("TMPDIR", own := f"draftline-{os.getuid()}")):
        parent = Path(os.environ.get(variable, ""))
        is_short = len(os.fsencode(parent / name)) <= _LONGEST_FOLDER
        if parent.is_absolute() and is_short and os.access(parent, os.W_OK):
            return parent / name
    return Path("/tmp") / own


def path_for(identity: str) -> Path:
    """Returns a socket's path. A container may share the folder, but not the paths or the process ids."""
    root = Path("/").stat()
    return folder() / f"{hash((root.st_dev, root.st_ino)) % 16**8:08x}-{identity[:16]}.sock"


def connect(path: Path) -> Channel | None:
    """Returns None if no process listens there."""
    connection = socket.socket(socket.AF_UNIX)
    try:
        _check_private(path.parent)
        connection.settimeout(PATIENCE_SECONDS)
        connection.connect(os.fspath(path))
    except BaseException as error:
        connection.close()
        if isinstance(error, FileNotFoundError | ConnectionError):
            return None
        raise
    return Channel(connection, path)


@contextmanager
def folder_locked(place: Path) -> Iterator[None]:
    """Makes the folder, and locks it while a socket in it is made or removed."""
    place.mkdir(mode=0o700, exist_ok=True)
    _check_private(place)
    descriptor, deadline = os.open(place, os.O_RDONLY), time.monotonic() + PATIENCE_SECONDS
    try:
        while time.monotonic() < deadline:
            with suppress(BlockingIOError):
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            time.sleep(0.002)
        else:
            raise LostError(f"another command has locked {place}")
        yield
    finally:
        os.close(descriptor)


def ask_all(*message: object) -> list[Any]:
    """Returns the answer of each process that gives one. It starts none."""
    pattern, answers = path_for("*"), []
    for path in sorted(pattern.parent.glob(pattern.name)):
        with suppress(LostError, OSError):
            if channel := connect(path):
                with closing(channel):
                    channel.send(*message)
                    kind, answer = channel.receive()
                answers += [answer] if kind == "return" else []
    return answers


def release_idle() -> bool:
    """Has each background process unload one idle model. Returns False if none has any."""
    return any(ask_all("release"))


def _check_private(place: Path) -> None:
    found = place.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.getuid() or found.st_mode & 0o077:
        raise LostError(f"{place} is not a folder of yours alone")


def _end_hung(path: Path | None) -> HungError:
    """Kills the process, which would otherwise keep its memory and delay every later command."""
    if path:
        with suppress(OSError, ValueError):
            os.kill(int(path.with_suffix(".pid").read_text()), signal.SIGKILL)
    return HungError(f"it was silent for {PATIENCE_SECONDS:g} s")
