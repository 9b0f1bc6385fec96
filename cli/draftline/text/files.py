"""Read text as people really save it: with a byte-order mark, as UTF-16, with any line ending."""

import codecs
import io
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import IO

from draftline.errors import InputError, brief

MAX_PROMPT_BYTES, MAX_SETTING_BYTES = 16 * 2**20, 2**20

_CHUNK = 2**16

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


class Text(str):
    """What a setting's file would hold, given in place of its path."""


@contextmanager
def readable(path: Path, role: str) -> Iterator[None]:
    """Around the opening of a file. `role` is what errors call it."""
    try:
        yield
    except (OSError, ValueError) as error:
        raise InputError(f"The {role} {path} cannot be read ({brief(error)}): check its path.") from None


def read_text(path: Path, role: str, limit: int) -> str:
    """More than `limit` bytes are refused."""
    with readable(path, role), path.open("rb") as stream:
        return read_stream(stream, f"The {role} {path}", limit)


def read_setting(path: Path | Text, role: str) -> str:
    """A file that each request needs. It is read again only if it has changed, as a pipe can be read once."""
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
    data = stream.read(limit + 1)
    if len(data) > limit:
        raise InputError(f"{subject} is larger than the limit of {limit >> 20} MiB: give a shorter one.")
    return "".join(read_chunks(io.BytesIO(data), subject))


def read_chunks(stream: IO[bytes], subject: str) -> Iterator[str]:
    """Text as it arrives, with every line ending made a line feed."""
    read = getattr(stream, "read1", stream.read)
    data = read(_CHUNK)
    encoding = _encoding(data)
    decoder, endings = codecs.getincrementaldecoder(encoding)(), io.IncrementalNewlineDecoder(None, True)
    line, started = 1, False
    while True:
        try:
            text = endings.decode(decoder.decode(data, not data), not data)
        except UnicodeError as error:
            line += data.count(b"\n", 0, getattr(error, "start", 0))
            raise InputError(
                f"{subject} is not {encoding.upper()} text (line {line}): save it as UTF-8."
            ) from None
        if "\0" in text:
            raise InputError(f"{subject} holds binary data: give plain text, saved as UTF-8.")
        yield text if started else text.lstrip("\ufeff")
        if not data:
            return
        line, started, data = line + text.count("\n"), started or bool(text), read(_CHUNK)


def read_lines(stream: IO[bytes], subject: str) -> Iterator[str]:
    """Each with its line feed, if it has one. Memory does not grow with their number."""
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


def _encoding(data: bytes) -> str:
    for mark, encoding in _MARKS:
        if data.startswith(mark):
            return encoding
    # Without a mark, UTF-16 shows in the zero half of its Latin letters.
    even, odd = data[0:512:2], data[1:512:2]
    if odd.count(0) > len(odd) / 2 and 0 not in even:
        return "utf-16-le"
    if even.count(0) > len(even) / 2 and 0 not in odd:
        return "utf-16-be"
    return "utf-8"
