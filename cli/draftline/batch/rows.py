"""The prompts of a batch file."""

import io
import json
import math
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, cast

from draftline.batch.reader import Record, read_records
from draftline.errors import InputError
from draftline.server.exchange import read_openai_tools
from draftline.server.fields import Fields
from draftline.text.files import MAX_PROMPT_BYTES, readable

_OF_TOOLS = ("tools", "tool_choice", "parallel_tool_calls")
_KEYS = ("id", "prompt", "messages", "system", *_OF_TOOLS)
_SYSTEM = re.compile("^system[ _-]?(prompt|message)$")


@dataclass(frozen=True)
class Row:
    id: str | float
    line: int
    prompt: Any = None
    """Text or messages, which the engine checks."""
    system: str | None = None
    error: str = ""
    other_keys: tuple[str, ...] = ()
    options: dict[str, object] = field(default_factory=dict)
    """For the engine. None of them names a file."""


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


@dataclass(frozen=True)
class Rows:
    """Each iteration reads the file from its start."""

    _stream: IO[bytes]
    _path: Path

    def __iter__(self) -> Iterator[Row]:
        records = read_records(self._stream, self._path.suffix.lower(), f"The batch file {self._path}")
        return (_row(number, record) for number, record in enumerate(records, 1))


@contextmanager
def open_rows(path: Path) -> Iterator[Rows]:
    """From a copy, as the file may be a pipe (`-`), or be edited during a run of hours."""
    with tempfile.TemporaryFile() as copy, ExitStack() as opened:
        with readable(path, "batch file"):
            source = sys.stdin.buffer if str(path) == "-" else opened.enter_context(path.open("rb"))
        stream = cast("IO[bytes]", _Copy(source, copy, f"The batch file {path}"))
        if b"\0" * 4 in (start := stream.read(2**16)[:4096]) or start.startswith(b"PK\x03\x04"):
            raise InputError(f"The batch file {path} is not text: save it as CSV, JSON Lines or plain text.")
        yield Rows(stream, path)


def _row(number: int, record: Record) -> Row:
    named = [
        (_SYSTEM.sub("system", name.strip().lower()), value)
        for name, value in record.fields
        if value is not None
    ]
    fields = {name: value for name, value in named if name in _KEYS}
    given, system = fields.get("id", number), fields.get("system")
    usable = isinstance(given, str | int) or (isinstance(given, float) and math.isfinite(given))
    prompt = fields.get("prompt", fields.get("messages"))
    problems = {
        record.problem: bool(record.problem),
        "has a key twice: keep one": len(fields) < sum(name in _KEYS for name, _ in named),
        "has an id that is neither text nor a number: change it": not usable,
        "has no prompt: add one, or messages": prompt is None,
        "has both a prompt and messages: keep one": {"prompt", "messages"} <= fields.keys(),
        "has a system prompt that is not text: put it in quotes": not isinstance(system, str | None),
    }
    row_id = given if usable and isinstance(given, str | float | int) else number
    if problem := next((problem for problem, found in problems.items() if found), None):
        return Row(row_id, record.line, error=f"Line {record.line} {problem}.")
    others = tuple(name for name, _ in named if name not in _KEYS)
    system = system if isinstance(system, str) else None
    try:
        options = _tool_options({name: fields[name] for name in _OF_TOOLS if name in fields})
    except InputError as error:
        return Row(row_id, record.line, error=f"Line {record.line}: {error}")
    return Row(row_id, record.line, prompt, system, other_keys=others, options=options)


def _tool_options(given: dict[str, object]) -> dict[str, object]:
    if not given:
        return {}
    if isinstance(cell := given.get("tools"), str):  # In a spreadsheet.
        with suppress(ValueError, RecursionError):
            given["tools"] = json.loads(cell)
    choice = given.pop("tool_choice") if isinstance(given.get("tool_choice"), str) else None
    read_openai_tools(fields := Fields(given))
    return fields.options | ({"tool_choice": choice} if choice else {})
