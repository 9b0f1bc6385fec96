"""What a result was made from, so that a rerun can tell whether it belongs. Stored results rely on this."""

import hashlib
import json
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from draftline.batch.results import Result
from draftline.batch.rows import Row
from draftline.settings.saving import standalone
from draftline.settings.schema import FILES, Settings, key
from draftline.text.files import read_setting

VERSION = 1

_OF_THE_MACHINE = (
    *("offline", "threads", "instruction-set", "parallel", "prompt-cache", "prompt-cache-size"),
    *("gpu-layers", "gpu-layers-draft", "ctx-size", "ctx-size-draft"),
    *("tensor-split", "n-cpu-moe", "rpc", "rpc-timeout"),
)
_SAMPLE_BYTES = 2**20


class Fingerprint(NamedTuple):
    version: str
    settings: str
    input: str

    def __str__(self) -> str:
        return ":".join(self)


def of_settings(settings: Settings) -> str:
    """Returns the digest of the settings that decide the answers.

    Only those that differ from their defaults count, so that a new option changes nothing. A file counts by
    its contents, so it may be moved.
    """
    plain = standalone(replace(settings, chosen=frozenset()))
    values = {name: value for name, value in plain.items() if name not in _OF_THE_MACHINE}
    for name in FILES:
        if key(name) in values:
            values[key(name)] = read_setting(getattr(settings, name), f"--{key(name)} file")
    for name in values.keys() & {"model", "draft"}:
        values[name] = _sample(str(values[name]))
    if settings.lora:
        values["lora"] = [_sample(str(path)) for path in settings.lora]
    return _digest(values)


def of_row(row: Row, settings: str) -> Fingerprint:
    more = [row.options, row.later_turns] if row.options or row.later_turns else []
    return Fingerprint(str(VERSION), settings, _digest([row.id, row.prompt, row.system, *more]))


def is_of_row(result: Result, row: Row) -> bool:
    """Whether a stored result belongs to this row.

    The first release, whose results have no `tool_calls`, read fewer of a row's fields. Its results stay
    valid.
    """
    found = result["fingerprint"].split(":", 2)[2:]
    return found in ([of_row(row, "").input], *[[_digest(row.plain)]] * ("tool_calls" not in result))


def _sample(name: str) -> object:
    """Identifies a large file by its size and its last bytes. A name that is no file stands for itself."""
    with suppress(OSError, ValueError), Path(name).open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(size - _SAMPLE_BYTES, 0))
        return [size, hashlib.sha256(file.read()).hexdigest()]
    return name


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]
