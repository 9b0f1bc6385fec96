"""Read text as people really save it: in any common encoding, with any line ending, perhaps compressed."""

import io
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from importlib import import_module
from pathlib import Path
from typing import IO, Any, cast

from draftline.errors import InputError, brief
from draftline.reporting import Reporter
from draftline.text.encodings import Decoder

MAX_PROMPT_BYTES, MAX_SETTING_BYTES = 16 * 2**20, 2**20

_CHUNK = 2**16
_PACKINGS = {rb"\x1f\x8b": "gzip", rb"BZh\d1AY&SY": "bz2", rb"\xfd7zXZ\0": "lzma"}


class Text(str):
    """The contents of a setting's file, given in place of its path."""


@contextmanager
def readable(path: Path, role: str) -> Iterator[None]:
    """Turns a failure to open or read a file into a clear error, which calls the file by its `role`."""
    try:
        yield
    except (OSError, ValueError) as error:
        raise InputError(f"The {role} {path} cannot be read ({brief(error)}): check its path.") from None


def read_text(path: Path, role: str, limit: int) -> str:
    """Returns a file's text. A file of more than `limit` bytes is refused."""
    with readable(path, role), path.open("rb") as stream:
        return read_stream(stream, f"The {role} {path}", limit)


def read_setting(path: Path | Text, role: str) -> str:
    """Returns the text of a file that every request needs.

    It is read again only if it has changed, since a pipe can be read just once.
    """
    if isinstance(path, Text):
        return _checked(path, role)
    with readable(path, role):
        found = path.stat()
    changes = (found.st_size, found.st_mtime_ns) if stat.S_ISREG(found.st_mode) else ()
    return _read_version(path, role, (found.st_dev, found.st_ino, *changes))


def _checked(text: str, role: str) -> str:
    try:
        size = len(text.encode())
    except UnicodeEncodeError:
        size = None
    if size is None or "\0" in text:
        raise InputError(f"The {role} holds bytes that are not text: give it as UTF-8.")
    if size > MAX_SETTING_BYTES:
        raise InputError(f"The {role} is larger than the limit of {MAX_SETTING_BYTES >> 20} MiB: shorten it.")
    return str(text)


@lru_cache(maxsize=8)
def _read_version(path: Path, role: str, _version: tuple[int, ...]) -> str:
    if not (text := read_text(path, role, MAX_SETTING_BYTES)).strip():
        raise InputError(f"The {role} {path} is empty: write it first.")
    return text


def read_stream(stream: IO[bytes], subject: str, limit: int) -> str:
    data = unpacked(stream, subject).read(limit + 1)
    if len(data) > limit:
        raise InputError(f"{subject} is larger than the limit of {limit >> 20} MiB: give a shorter one.")
    return "".join(read_chunks(io.BytesIO(data), subject))


def read_chunks(stream: IO[bytes], subject: str) -> Iterator[str]:
    """Yields text as it arrives, with every line ending turned into a line feed."""
    read = getattr(stream, "read1", stream.read)
    data = read(_CHUNK)
    decoder, endings, started = Decoder(data, subject), io.IncrementalNewlineDecoder(None, True), False
    while True:
        text = endings.decode(decoder.decode(data), not data)
        yield text if started else text.lstrip("\ufeff")
        if not data:
            return
        started, data = started or bool(text), read(_CHUNK)


def unpacked(stream: IO[bytes], subject: str) -> IO[bytes]:
    """Decompresses a gzip, bzip2 or xz stream. Any other stream is returned as it is."""
    start = getattr(stream, "peek", lambda size: b"")(16)
    packing = next((name for magic, name in _PACKINGS.items() if re.match(magic, start)), None)
    if packing is None:
        return stream
    Reporter().note(f"{subject} is compressed, so it is unpacked as it is read.")
    return cast("IO[bytes]", io.BufferedReader(_Unpacking(import_module(packing).open(stream), subject)))


class _Unpacking(io.RawIOBase):
    def __init__(self, packed: IO[bytes], subject: str) -> None:
        self._packed, self._subject = packed, subject

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            data = self._packed.read(len(buffer))
        except Exception as error:  # Each of the three modules has errors of its own.
            raise InputError(f"{self._subject} cannot be unpacked ({brief(error)}): get it again.") from None
        buffer[: len(data)] = data
        return len(data)


def read_lines(stream: IO[bytes], subject: str) -> Iterator[str]:
    """Yields each line with its line feed, if it has one. Memory does not grow with the number of lines."""
    held, number = "", 1
    for chunk in read_chunks(stream, subject):
        first, *others = chunk.split("\n")
        *lines, held = held + first, *others
        number += len(lines)
        if len(held) > MAX_PROMPT_BYTES:
            raise InputError(
                f"{subject} has more than {MAX_PROMPT_BYTES >> 20} MiB on line {number}: shorten it."
            )
        yield from (f"{line}\n" for line in lines)
    if held:
        yield held
