"""Reads users' text files: Unicode as it is, and any other encoding only if `--encoding` names it."""

import codecs
import io
import json
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from importlib import import_module
from pathlib import Path
from typing import IO

from draftline.errors import InputError, brief
from draftline.reporting import Reporter

MAX_PROMPT_BYTES, MAX_SETTING_BYTES = 16 * 2**20, 2**20
COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "lzma"}

_CHUNK = 2**16
_ODD_CONTROLS = re.compile(r"[\x01-\x07\x0e-\x1a]|\x1b[$(]")
"""Text in ISO 2022, or in UTF-16 with no byte-order mark, may look like ASCII. Then it has these."""


class Text(str):
    """The contents of a setting's file, given in place of its path."""

    path: Path | None = None
    """The file that they were read from, if any."""


def subject_of(source: Path | Text, role: str) -> str:
    """Returns how an error message refers to a setting's file."""
    path = source.path if isinstance(source, Text) else source
    return f"The {role} {path}" if path else f"The {role}"


@contextmanager
def readable(path: Path, role: str) -> Iterator[None]:
    """Turns a failure to open or read a file into a clear error, which calls the file by its `role`."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # Each decompressor has errors of its own.
        is_damaged = path.suffix.lower() in COMPRESSIONS and not getattr(error, "errno", None)
        fix = "it is not compressed as its name says, or is damaged" if is_damaged else "check its path"
        raise InputError(f"The {role} {path} cannot be read ({brief(error)}): {fix}.") from None


def open_bytes(path: Path) -> IO[bytes]:
    """Opens a file, and decompresses it if its name ends in .gz, .bz2 or .xz."""
    module = COMPRESSIONS.get(path.suffix.lower())
    return import_module(module).open(path) if module else path.open("rb")


def read_text(path: Path, role: str, limit: int, encoding: str | None = None) -> str:
    """Returns a file's text. A file of more than `limit` bytes is refused."""
    with readable(path, role), open_bytes(path) as stream:
        return read_stream(stream, f"The {role} {path}", limit, encoding)


def read_setting(path: Path | Text, role: str, encoding: str | None) -> str:
    """Returns the text of a file that every request needs.

    It is read again only if it has changed, since a pipe can be read just once.
    """
    if isinstance(path, Text):
        return _checked(path, role)
    with readable(path, role):
        found = path.stat()
    changes = (found.st_size, found.st_mtime_ns) if stat.S_ISREG(found.st_mode) else ()
    return _read_version(path, role, encoding, (found.st_dev, found.st_ino, *changes))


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
def _read_version(path: Path, role: str, encoding: str | None, _version: tuple[int, ...]) -> str:
    if not (text := read_text(path, role, MAX_SETTING_BYTES, encoding)).strip():
        raise InputError(f"The {role} {path} is empty: write it first.")
    return text


def read_stream(stream: IO[bytes], subject: str, limit: int, encoding: str | None = None) -> str:
    data = stream.read(limit + 1)
    if len(data) > limit:
        raise InputError(f"{subject} is larger than the limit of {limit >> 20} MiB: give a shorter one.")
    copy = io.BytesIO(data)
    return "".join(read_chunks(copy, subject, unless_unicode(copy, subject, encoding)))


def unless_unicode(stream: IO[bytes], subject: str, encoding: str | None) -> str | None:
    """Returns `encoding` if the stream needs it, since one command's files need not all be saved alike."""
    if not encoding:
        return None
    is_marked = stream.read(4).startswith(
        (codecs.BOM_UTF8, codecs.BOM_LE, codecs.BOM_BE, codecs.BOM_UTF32_BE)
    )
    stream.seek(0)
    try:
        is_ascii, has_controls = True, False
        for chunk in read_chunks(stream, subject):
            is_ascii &= chunk.isascii()
            has_controls |= bool(_ODD_CONTROLS.search(chunk))
    except _UndecodableError:
        return encoding
    finally:
        stream.seek(0)
    if is_ascii and has_controls and not is_marked:
        return encoding
    if not (is_marked or is_ascii or encoding.lower().startswith("utf")):
        Reporter().note(f"{subject} is read as Unicode, which it seems to be, and not as {encoding}.")
    return None


class _UndecodableError(InputError):
    pass


def read_chunks(stream: IO[bytes], subject: str, encoding: str | None = None) -> Iterator[str]:
    """Yields text as it arrives, with every line ending turned into a line feed."""
    read, line = getattr(stream, "read1", stream.read), 1
    data = read(_CHUNK)
    name = encoding or json.detect_encoding(data)  # UTF-8, unless the start shows UTF-16 or UTF-32.
    decoder = io.IncrementalNewlineDecoder(codecs.getincrementaldecoder(name)(), translate=True)
    while True:
        try:
            text = decoder.decode(data, not data)
        except UnicodeError as error:
            line += data.count(b"\n", 0, getattr(error, "start", 0))
            raise _UndecodableError(
                f"{subject} is not {name.upper().removesuffix('-SIG')} text (line {line}): save it as UTF-8, "
                "or name its encoding, as in --encoding cp1252."
            ) from None
        if "\0" in text:
            raise _UndecodableError(
                f"{subject} holds binary data: give plain text, saved as UTF-8 or named with --encoding."
            )
        yield text.lstrip("\ufeff") if line == 1 else text
        if not data:
            return
        line, data = line + text.count("\n"), read(_CHUNK)


def read_lines(stream: IO[bytes], subject: str, encoding: str | None = None) -> Iterator[str]:
    """Yields each line with its line feed, if it has one. Memory does not grow with the number of lines."""
    held, number = io.StringIO(), 1
    for chunk in read_chunks(stream, subject, encoding):
        for part in io.StringIO(chunk):
            held.write(part)
            if held.tell() > MAX_PROMPT_BYTES:
                raise InputError(
                    f"{subject} has more than {MAX_PROMPT_BYTES >> 20} MiB on line {number}: shorten it."
                )
            if part.endswith("\n"):
                yield held.getvalue()
                held, number = io.StringIO(), number + 1
    if held.tell():
        yield held.getvalue()
