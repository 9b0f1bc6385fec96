"""Read text as people really save it: with a byte-order mark, as UTF-16, with any line ending."""

import codecs
from pathlib import Path
from typing import BinaryIO

from draftline.errors import InputError, brief

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def read_text(path: Path, role: str, limit: int) -> str:
    """A file's text. `role` is what errors call it; more than `limit` bytes are refused."""
    try:
        with path.open("rb") as stream:
            return read_stream(stream, f"The {role} {path}", limit)
    except (OSError, ValueError) as error:
        raise InputError(f"The {role} {path} cannot be read ({brief(error)}): check its path.") from None


def read_stream(stream: BinaryIO, subject: str, limit: int) -> str:
    data = stream.read(limit + 1)
    if len(data) > limit:
        raise InputError(f"{subject} is larger than the limit of {limit >> 20} MiB: give a shorter one.")
    encoding = _encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(
            f"{subject} is not {encoding.upper()} text (line {line}): save it as UTF-8."
        ) from None
    if "\0" in text:
        raise InputError(f"{subject} holds binary data: give plain text, saved as UTF-8.")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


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
