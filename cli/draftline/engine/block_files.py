"""The prompt cache's folder: one checksummed file a block, with the least recently used evicted first."""

import os
import shutil
import tempfile
import time
import zlib
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from draftline.storage import folders

_CHECKSUM_BYTES = 4
_FREE_SHARE = 0.1
"""The share of the disk that the cache always leaves free."""
_REST_SECONDS = 3600


class _File(NamedTuple):
    used_at: int
    size: int
    path: Path


class BlockFiles:
    def __init__(self, most_bytes: float) -> None:
        self._folder, self._most_bytes = folders.cache("prompts"), most_bytes
        self._written, self._written_since = 0, time.monotonic()
        self._room = 0.0
        self._droppable: list[_File] = []

    def has(self, name: str) -> bool:
        return os.path.exists(self._folder / name)  # noqa: PTH110 (It never raises.)

    def read(self, name: str) -> bytes | None:
        """Returns a block's content, or None if it is absent or damaged. A damaged file is deleted."""
        with suppress(OSError), (self._folder / name).open("rb", buffering=0) as file:
            checksum, state = file.read(_CHECKSUM_BYTES), file.readall()
            if state and checksum == _checksum(name, state):
                return state
            self.drop(name)
        return None

    def drop(self, name: str) -> None:
        with suppress(OSError):
            (self._folder / name).unlink()

    def touch(self, names: Sequence[str]) -> None:
        """Marks blocks as just used. Later ones count as older, as they are useless without earlier ones."""
        now = time.time_ns()
        for at, name in enumerate(names):
            with suppress(OSError):
                os.utime(self._folder / name, ns=(now - 10**6 * at,) * 2)

    def begin(self, spared: Sequence[str]) -> None:
        """Prepares to write one text's blocks. Any file but the `spared` may be evicted for them."""
        if time.monotonic() - self._written_since > _REST_SECONDS:
            self._written, self._written_since = 0, time.monotonic()
        self._stop()
        with suppress(OSError):
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._folder.chmod(0o700)
            files, disk, keep = _files(self._folder), shutil.disk_usage(self._folder), set(spared)
            # Some network folders report no size at all.
            free = disk.free - _FREE_SHARE * disk.total if disk.total else self._most_bytes
            self._room = min(self._most_bytes - sum(file.size for file in files), free)
            self._droppable = sorted((file for file in files if file.path.name not in keep), reverse=True)

    def write(self, name: str, state: bytes) -> None:
        """Writes the next block. After an error or a limit, the rest of the text is silently left out."""
        size = _CHECKSUM_BYTES + len(state)
        # A long batch would otherwise wear the disk out, only to push out what it has just written.
        if self._written + size > self._most_bytes:
            self._stop()
        while self._room < size and self._droppable:
            self._room += (oldest := self._droppable.pop()).size
            self.drop(oldest.path.name)
        if self._room < size:
            return self._stop()
        try:
            self._write(name, state)
        except OSError:
            return self._stop()
        self._room, self._written = self._room - size, self._written + size
        return None

    def _stop(self) -> None:
        self._room, self._droppable = 0, []

    def _write(self, name: str, state: bytes) -> None:
        """Writes a block atomically, to a file that only its owner can read."""
        handle, partial = tempfile.mkstemp(".partial", ".", self._folder)
        try:
            with os.fdopen(handle, "wb") as file:
                file.writelines((_checksum(name, state), state))
            Path(partial).replace(self._folder / name)
        finally:
            Path(partial).unlink(missing_ok=True)


def _files(folder: Path) -> list[_File]:
    found = []
    for path in folder.iterdir():
        with suppress(OSError):  # Another command may be dropping it.
            found.append(_File((stat := path.stat()).st_mtime_ns, stat.st_size, path))
    return found


def _checksum(name: str, state: bytes) -> bytes:
    return zlib.crc32(state, zlib.crc32(name.encode())).to_bytes(_CHECKSUM_BYTES)
