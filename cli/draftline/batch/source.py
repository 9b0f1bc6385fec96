"""Open a batch file so that it can be read again and again."""

import io
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any, cast

from draftline.errors import InputError
from draftline.text.files import MAX_PROMPT_BYTES, readable, unpacked


class _Copy(io.RawIOBase):
    """Copies a source only as far as it is read, so an endless row is refused before it fills the disk."""

    def __init__(self, source: IO[bytes], copy: IO[bytes], subject: str) -> None:
        self._source, self._copy, self._subject = source, copy, subject
        self._blank = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = 0) -> int:
        return self._copy.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        if not (data := self._copy.read(len(buffer))) and not self._source.closed:
            self._copy.write(data := self._source.read(len(buffer)))
            self._blank = 0 if data.strip(b" \t\r\n\0,") else self._blank + len(data)
            if self._blank > MAX_PROMPT_BYTES:
                raise InputError(
                    f"{self._subject} has {MAX_PROMPT_BYTES >> 20} MiB with no text in it: remove that."
                )
            if not data:
                self._source.close()
        buffer[: len(data)] = data
        return len(data)


@contextmanager
def opened_copy(path: Path, role: str) -> Iterator[IO[bytes]]:
    """Opens a copy of the file, since it may be a pipe (`-`), or be edited during a run of hours."""
    subject = f"The {role} {path}"
    with tempfile.TemporaryFile() as copy, ExitStack() as opened:
        with readable(path, role):
            source = sys.stdin.buffer if str(path) == "-" else opened.enter_context(path.open("rb"))
            stream = cast("IO[bytes]", _Copy(unpacked(source, subject), copy, subject))
        if b"\0" * 4 in (start := stream.read(2**16)[:4096]) or start.startswith(b"PK\x03\x04"):
            raise InputError(f"{subject} is not text: save it as CSV, JSON Lines or plain text.")
        yield stream
