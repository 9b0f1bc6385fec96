"""Hashes a batch's settings and rows, to recognise their results later. Stored results rely on this."""

import hashlib
import json
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from draftline.batch.rows import Row
from draftline.settings.saving import standalone
from draftline.settings.schema import FILES, Settings, key
from draftline.text.files import read_setting

VERSION = 1

_OF_THE_MACHINE = (
    *("offline", "threads", "instruction-set", "parallel", "prompt-cache", "prompt-cache-size"),
    *("gpu-layers", "gpu-layers-draft", "ctx-size", "ctx-size-draft"),
    *("tensor-split", "n-cpu-moe", "rpc", "rpc-timeout", "encoding"),
)
_SAMPLE_BYTES = 2**20


def of_settings(settings: Settings) -> str:
    """Returns the digest of the settings that decide the answers.

    Only those that differ from their defaults count, so that a new option changes nothing. A file counts by
    its contents, so it may be moved.
    """
    plain = standalone(replace(settings, chosen=frozenset()))
    values = {name: value for name, value in plain.items() if name not in _OF_THE_MACHINE}
    for name in FILES:
        if key(name) in values:
            values[key(name)] = read_setting(
                getattr(settings, name), f"--{key(name)} file", settings.encoding
            )
    for name in values.keys() & {"model", "draft"}:
        values[name] = _sample(str(values[name]))
    if settings.lora:
        values["lora"] = [_sample(str(path)) for path in settings.lora]
    return _digest(values)


def of_row(row: Row, settings: str) -> str:
    """Returns a result's `fingerprint`, given the digest of its settings."""
    return f"{VERSION}:{settings}:{_digest([row.id, *_question(row)])}"


def source_of(row: Row) -> str:
    """Returns a result's `source`: digests of what the row asks and of all its cells, wherever it stands."""
    return f"{_digest(_question(row))}:{_digest(row.record and row.record.cells)}"


def first_release_digest(row: Row) -> str:
    """The first release read fewer of a row's fields. Its results, which have no `tool_calls`, stay valid."""
    return _digest(row.plain)


def digest_as_number(row: Row) -> Callable[[int], str]:
    """Returns the digest that a row without an id had at any other place in the file."""
    rest = json.dumps(_question(row), sort_keys=True)[1:].encode()
    return lambda number: hashlib.sha256(b"[%d, %s" % (number, rest)).hexdigest()[:12]


def _question(row: Row) -> list[object]:
    return [
        row.prompt,
        row.system,
        *([row.options, row.later_turns] if row.options or row.later_turns else []),
    ]


def _sample(name: str) -> object:
    """Identifies a large file by its size and its last bytes. A name that is no file stands for itself."""
    with suppress(OSError, ValueError), Path(name).open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(size - _SAMPLE_BYTES, 0))
        return [size, hashlib.sha256(file.read()).hexdigest()]
    return name


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]
