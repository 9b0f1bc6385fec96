"""Read a GGUF's header, so that a bad file is explained before llama.cpp sees it.

The `gguf` package's reader takes seconds on a large vocabulary, and trusts the counts in the file.
"""

import math
import mmap
import struct
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

from draftline.errors import InputError, brief
from draftline.models.choose import shards
from draftline.models.formats import stored_size
from draftline.storage import records

# The `struct` code for each of GGUF's scalar type ids.
_SCALARS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_MANY_STRINGS = 10_000
_MAX_COUNT = 2**24
_LENGTH = struct.Struct("<Q")
_REDOWNLOAD = "delete it and download it again"


class Matrix(NamedTuple):
    format: str
    size: int
    stacked: bool
    """Whether the tensor holds several matrices, as for the experts of a mixture-of-experts model."""


class Strings(Sequence[bytes]):
    """An array of strings, kept as the file stores it. It is split into items only when one is read."""

    def __init__(self, stored: bytes, count: int) -> None:
        self.stored, self._count = stored, count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        return self._items[index]

    def __iter__(self) -> Iterator[bytes]:
        return iter(self._items)

    @cached_property
    def _items(self) -> list[bytes]:
        items, at = [], 0
        for _ in range(self._count):
            start = at + 8
            at = start + _LENGTH.unpack_from(self.stored, at)[0]
            items.append(self.stored[start:at])
        return items


@dataclass
class Header:
    path: Path
    metadata: dict[str, Any]
    """String values stay bytes, as the file stores them."""
    matrices: dict[str, Matrix] = field(default_factory=dict)
    part: Literal["MTP", "self"] | None = None
    """Set if the header describes a draft model that is part of the main model's file."""

    @property
    def weight_bytes(self) -> int:
        return sum(matrix.size for matrix in self.matrices.values())

    @property
    def architecture(self) -> str:
        return self.text("general.architecture")

    @property
    def tokens(self) -> Sequence[bytes]:
        return self.array("tokenizer.ggml.tokens")

    @property
    def is_recurrent(self) -> bool:
        """Whether any of the model's layers is recurrent."""
        return any(map(self.number, ("ssm.conv_kernel", "shortconv.l_cache", "wkv.head_size")))

    def text(self, key: str) -> str:
        value = self.metadata.get(key)
        return value.decode(errors="replace") if isinstance(value, bytes) else ""

    def per_layer(self, key: str) -> list[int]:
        """Returns one value for each layer, whether the file gives one for all or a list. Empty if absent."""
        listed = self.array(f"{self.architecture}.{key}")
        each = [value for value in listed if isinstance(value, int) and value >= 0]
        if each or not self.number(key):
            return each
        return [self.number(key)] * min(self.number("block_count"), 2**16)

    def number(self, key: str) -> int:
        """Returns one of the architecture's integers, such as `context_length`, or 0 if it is absent."""
        value = self.metadata.get(f"{self.architecture}.{key}")
        return value if isinstance(value, int) and value > 0 else 0

    def array(self, key: str) -> Sequence[Any]:
        value = self.metadata.get(key)
        return value if isinstance(value, list | Strings) else []


def read_model(path: Path) -> Header:
    return whole_model([read_header(path.with_name(name)) for name in shards(path.name)])


def whole_model(headers: Sequence[Header]) -> Header:
    """Merge the shards' headers into the first one. Raises if the model is not one that writes text."""
    first, *others = headers
    for other in others:
        first.matrices |= other.matrices
    if kind := _other_kind(first):
        raise InputError(
            f"{first.path} is {kind}, not a model that writes text: choose a chat or base model."
        )
    return first


def read_header(path: Path) -> Header:
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not a regular file: give the path of a .gguf file.")
        if not path.stat().st_size:
            raise InputError(f"{path} is empty: {_REDOWNLOAD}.")
        record = records.path_for("headers", records.file_identity(path))
        known = kept if isinstance(kept := records.read(record), dict) else {}
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            header = parse_header(path, data, len(data), ends := dict(known))
    except OSError as error:
        raise InputError(f"The model file {path} cannot be read ({brief(error)}): check its path.") from None
    if ends != known:
        records.write(record, ends)
    return header


class CutShortError(InputError):
    """The bytes end inside the header."""


def parse_header(path: Path, start: bytes | mmap.mmap, file_size: int, ends: dict[str, Any]) -> Header:
    """Parse a header from the first bytes of a file.

    `ends` caches where its long string arrays end, so that a later parse need not walk through them.
    """
    if start[:4] != b"GGUF":
        raise InputError(f"{path} {_instead_of_gguf(start[:512])}.")
    try:
        return _Parser(path, start, ends).parse(file_size)
    except struct.error:
        raise CutShortError(f"{path} is cut short or damaged inside its header: {_REDOWNLOAD}.") from None
    except (ValueError, KeyError, OverflowError):
        raise InputError(f"{path} has a damaged header: {_REDOWNLOAD}.") from None


def _instead_of_gguf(start: bytes) -> str:
    if start.startswith(b"version https://git-lfs"):
        return "is a Git LFS pointer, not the model: run `git lfs pull` in its repo"
    if start.lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml")):
        return "is a web page, not the model: give draftline the page's huggingface.co link"
    if start[8:9] == b"{":
        return "holds safetensors: give its folder, which draftline will convert"
    return "is not a GGUF file: give a .gguf model"


def _other_kind(header: Header) -> str | None:
    declared = header.metadata.get("general.type")
    if header.architecture == "clip" or declared == b"mmproj":
        return "a vision or audio projector"
    if declared in (b"adapter", b"imatrix"):
        return f"an {declared.decode()}"
    sees_ahead = header.metadata.get(f"{header.architecture}.attention.causal") is False
    if header.architecture != "dflash" and (sees_ahead or header.number("pooling_type")):
        return "an embedding model"
    if not header.tokens:
        return "a GGUF with no vocabulary"
    return None if header.matrices else "a GGUF with no weights"


class _Parser:
    def __init__(self, path: Path, data: bytes | mmap.mmap, ends: dict[str, Any]) -> None:
        self._path, self._data, self._at, self._ends = path, data, 4, ends

    def parse(self, file_size: int) -> Header:
        version, tensor_count, key_count = self._unpack("IQQ")
        if version not in (2, 3):
            raise InputError(f"{self._path} is GGUF version {version}, not 2 or 3: get a current copy.")
        header = Header(self._path, {})
        for _ in range(_bounded(key_count)):
            key = self._string().decode(errors="replace")
            header.metadata[key] = self._value(*self._unpack("I"))

        data_end = 0
        for _ in range(_bounded(tensor_count)):
            name = self._string().decode(errors="replace")
            shape = self._unpack(f"{_bounded(self._unpack('I')[0], limit=4)}Q")
            type_id, offset = self._unpack("IQ")
            kind, size = stored_size(type_id, math.prod(shape))
            data_end = max(data_end, offset + size)
            if len(shape) > 1:
                header.matrices[name] = Matrix(kind, size, math.prod(shape[2:]) > 1)

        alignment = header.metadata.get("general.alignment", 32)
        if not isinstance(alignment, int) or alignment < 1:
            raise ValueError("alignment")
        needed = self._at + -self._at % alignment + data_end
        if data_end and file_size < needed:
            raise InputError(
                f"{self._path} is cut short, at {file_size:,} of {needed:,} bytes: {_REDOWNLOAD}."
            )
        return header

    def _value(self, type_id: int) -> Any:
        if type_id == _STRING:
            return self._string()
        if type_id != _ARRAY:
            return self._unpack(_SCALARS[type_id])[0]
        item_type, count = self._unpack("IQ")
        if item_type == _STRING:
            return self._strings(_bounded(count))
        return list(self._unpack(f"{_bounded(count)}{_SCALARS[item_type]}"))

    def _strings(self, count: int) -> Strings:
        start = at = self._at
        match self._ends.get(str(start)):
            case [int(end), int(checksum)] if zlib.crc32(self._data[start:end]) == checksum:
                at = end
            case _:
                for _ in range(count):
                    at += 8 + _bounded(_LENGTH.unpack_from(self._data, at)[0], limit=2**28)
                if count > _MANY_STRINGS:
                    self._ends[str(start)] = [at, zlib.crc32(self._data[start:at])]
        self._at = at
        return Strings(self._data[start:at], count)

    def _string(self) -> bytes:
        (length,) = _LENGTH.unpack_from(self._data, self._at)
        self._at += 8 + _bounded(length, limit=2**28)
        return self._data[self._at - length : self._at]

    def _unpack(self, layout: str) -> tuple[Any, ...]:
        values = struct.unpack_from("<" + layout, self._data, self._at)
        self._at += struct.calcsize("<" + layout)
        return values


def _bounded(count: int, limit: int = _MAX_COUNT) -> int:
    if count > limit:
        raise ValueError("count")
    return count
