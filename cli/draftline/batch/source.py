"""Keeps a copy of a batch file, since it may be a pipe (`-`), or be edited during a run of hours."""

import io
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, cast

from draftline.errors import InputError
from draftline.text.files import MAX_PROMPT_BYTES, open_bytes, readable

_CHUNK = 2**16


class Copy:
    """Copies a source only as far as it is read, so an endless row is refused before it fills the disk."""

    def __init__(self, source: IO[bytes], copy: IO[bytes], path: Path, role: str) -> None:
        self._source, self._copy, self._path, self._role = source, copy, path, role
        self._size = self._blank = 0

    def reader(self) -> IO[bytes]:
        """Returns a stream from the start, which is independent of all others."""
        return cast("IO[bytes]", _Reader(self))

    def whole(self) -> IO[bytes]:
        while self.read(self._size, _CHUNK):
            pass
        return self._copy

    def read(self, offset: int, size: int) -> bytes:
        if offset == self._size and not self._source.closed:
            with readable(self._path, self._role):
                data = self._source.read(_CHUNK)
            self._size += self._copy.write(data)
            self._copy.flush()
            self._blank = 0 if data.strip(b" \t\r\n\0,") else self._blank + len(data)
            if self._blank > MAX_PROMPT_BYTES:
                raise InputError(
                    f"The {self._role} {self._path} has {MAX_PROMPT_BYTES >> 20} MiB with no text in it: "
                    "remove that."
                )
            if not data:
                self._source.close()
        return os.pread(self._copy.fileno(), size, offset)


class _Reader(io.RawIOBase):
    def __init__(self, copy: Copy) -> None:
        self._copy, self._offset = copy, 0

    def seek(self, offset: int, whence: int = 0) -> int:
        self._offset = offset
        return offset

    def readinto(self, buffer: Any) -> int:
        data = self._copy.read(self._offset, len(buffer))
        buffer[: len(data)] = data
        self._offset += len(data)
        return len(data)


@contextmanager
def opened_copy(path: Path, role: str) -> Iterator[Copy]:
    with tempfile.TemporaryFile() as copy, ExitStack() as opened:
        with readable(path, role):
            source = sys.stdin.buffer if str(path) == "-" else opened.enter_context(open_bytes(path))
        yield Copy(source, copy, path, role)
