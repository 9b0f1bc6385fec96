"""The records of a batch file, in whichever format it has. Memory does not grow with their number."""

import csv
import json
import re
from collections.abc import Iterator
from itertools import chain, islice, tee
from typing import IO, NamedTuple

from draftline.errors import InputError
from draftline.text.files import MAX_PROMPT_BYTES, read_chunks, read_lines

_TITLE_LINES = 30
_DELIMITERS = "\t,;|"
_BETWEEN_VALUES = re.compile(r"[\s,]*")


class Record(NamedTuple):
    line: int
    fields: list[tuple[str, object]]
    problem: str = ""
    """What is wrong with it, and the fix."""


def read_records(stream: IO[bytes], suffix: str, subject: str) -> Iterator[Record]:
    """From the start of `stream`. A flaw that leaves the rest of the file in doubt is an error."""
    stream.seek(0)
    start = next((chunk for chunk in read_chunks(stream, subject) if chunk.strip()), "").lstrip()
    stream.seek(0)
    is_table, is_json = suffix in (".csv", ".tsv"), suffix in (".json", ".jsonl", ".ndjson")
    may_be_json = is_json or not (is_table or _is_about_json(start.partition("\n")[0]))
    if may_be_json and re.match(r'\[\s*[{"\]]|\{[ \t]*\n\s*"', start):
        return _json_values(read_chunks(stream, subject), subject, in_array=start[0] == "[")
    lines = read_lines(stream, subject)
    if is_json or (may_be_json and re.match(r'\{\s*"', start)):
        return _json_lines(lines)
    head = list(islice(lines, _TITLE_LINES))
    # Plain text may well have a line that looks like a header, so there only the first one counts.
    for at, line in islice(
        ((at, line) for at, line in enumerate(head) if line.strip()), None if is_table else 1
    ):
        if header := _header(line, surely_a_table=is_table):
            return _table(chain(head[at + 1 :], lines), at + 1, *header, subject)
    if is_table and start:
        raise InputError(
            f"{subject} has no column named prompt in its first {_TITLE_LINES} lines: add a header."
        )
    return (
        Record(at, [("prompt", line.strip())])
        for at, line in enumerate(chain(head, lines), 1)
        if line.strip()
    )


def _is_about_json(line: str) -> bool:
    """As in: ["b", "a"] sort this list."""
    try:
        return bool(line[json.JSONDecoder().raw_decode(line)[1] :].strip(", "))
    except (ValueError, RecursionError):
        return False


def _of_value(line: int, value: object) -> Record:
    if isinstance(value, dict):
        return Record(line, list(value.items()))
    if isinstance(value, str):
        return Record(line, [("prompt", value)])
    return Record(line, [], 'is not an object: write it as {"prompt": "..."}')


def _json_lines(lines: Iterator[str]) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        if text := line.strip().lstrip("\ufeff").removesuffix(","):
            try:
                yield _of_value(number, json.loads(text, strict=False))
            except (ValueError, RecursionError) as error:
                yield Record(number, [], f"is not JSON ({getattr(error, 'msg', 'too large')}): correct it")


def _json_values(chunks: Iterator[str], subject: str, *, in_array: bool) -> Iterator[Record]:
    """The items of an array, or objects that follow each other over several lines each."""
    decoder, held, at, line = json.JSONDecoder(strict=False), "", 0, 1
    brackets = "[]" * in_array
    while True:
        start = at + len((_BETWEEN_VALUES.match(held, at) or [""])[0])
        line, at = line + held.count("\n", at, start), start
        if brackets and held.startswith(brackets[0], at):
            brackets, at = brackets[1:], at + 1
            continue
        try:
            value, end = decoder.raw_decode(held, at)
            flaw = "it is cut short", line
        except (ValueError, RecursionError) as error:
            value, end = None, len(held)
            flaw = getattr(error, "msg", "too large"), line + held.count("\n", at, getattr(error, "pos", at))
        if end < len(held):
            yield _of_value(line, value)
            line, at = line + held.count("\n", at, end), end
            continue
        # Reading twice as much each time keeps a long value from being parsed again and again.
        more = "".join(islice(chunks, 1 + (len(held) - at) // 2**16))
        if not more and at == len(held) and not brackets:
            return
        if not more and value is not None and not brackets:
            more = "\n"
        if not more or len(held) - at > MAX_PROMPT_BYTES:
            cause = flaw[0] if at < len(held) else "it is cut short"
            raise InputError(f"{subject} is not valid JSON at line {flaw[1]} ({cause}): correct it.")
        held, at = held[at:] + more, 0


def _header(line: str, *, surely_a_table: bool) -> tuple[list[str], str] | None:
    for delimiter in _DELIMITERS if len(line) < 2**16 else "":
        names = [
            name.strip() for name in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        ]
        if "prompt" in map(str.lower, names) and (
            surely_a_table or f"{delimiter} " not in line or all(map(str.isidentifier, names))
        ):
            # With one column, spreadsheets leave unquoted whatever they would not have split on.
            return names, delimiter if len(names) > 1 else "\0"
    return None


def _table(
    lines: Iterator[str], skipped: int, names: list[str], delimiter: str, subject: str
) -> Iterator[Record]:
    csv.field_size_limit(MAX_PROMPT_BYTES)
    columns = max(at for at, name in enumerate(names, 1) if name)
    lines, copy = tee(lines)
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    while True:
        line = skipped + rows.line_num + 1
        try:
            parsed = next(rows)
        except StopIteration:
            return
        except csv.Error:
            parsed = None
        raw = list(islice(copy, skipped + rows.line_num + 1 - line))
        # With tabs or a single column, quotes are often just text.
        if parsed is None and (len(raw) > 1 or delimiter not in "\t\0"):
            raise InputError(
                f"{subject} has a stray quote in the row at line {line}: put quotes around that cell, and "
                "double those inside it."
            )
        cells = [_trimmed(cell) for cell in (raw[0].split(delimiter) if parsed is None else parsed)]
        if any(cells) and cells != names:
            fields: list[tuple[str, object]] = [pair for pair in zip(names, cells, strict=False) if all(pair)]
            extra = any(cells[columns:])
            yield Record(line, fields, "has more cells than the header: put it in quotes" if extra else "")


def _trimmed(cell: str) -> str:
    """Several lines may be code, whose indent counts."""
    return cell.strip("\n") if "\n" in cell.strip() else cell.strip()
