"""Reads the records of a batch file that is text, CSV or JSON. Memory does not grow with their number."""

import csv
import json
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import chain, islice, tee, zip_longest
from typing import IO, NamedTuple, Self

from draftline.errors import InputError
from draftline.text.files import MAX_PROMPT_BYTES, read_chunks, read_lines

TITLE_LINES = 30
_DELIMITERS = "\t,;|"
_BETWEEN_VALUES = re.compile(r"[\s,]*")


class TypedCell(str):
    """A workbook's cell as text. It keeps its value and number format for a table that is a workbook too."""

    value: object
    number_format: str

    @classmethod
    def of(cls, text: str, value: object, number_format: str) -> Self:
        cell = cls(text)
        cell.value, cell.number_format = value, number_format
        return cell


class Record(NamedTuple):
    line: int
    fields: list[tuple[str, object]]
    problem: str = ""
    """What is wrong with it, and the fix."""
    table_cells: list[tuple[str, object]] | None = None
    delimiter: str = ""

    @property
    def cells(self) -> list[tuple[str, object]]:
        """The fields as they were written. For a table, that includes empty cells and surrounding spaces."""
        return self.fields if self.table_cells is None else self.table_cells


def read_records(
    reopen: Callable[[], IO[bytes]],
    suffix: str,
    subject: str,
    encoding: str | None,
    column: str | None,
    others: Sequence[str],
) -> Iterator[Record]:
    """Reads a text file. A flaw that leaves the rest of the file in doubt is an error.

    A table's header is the first line that names `column`, or without that `prompt` or one of the `others`.
    """
    start = next((chunk for chunk in read_chunks(reopen(), subject, encoding) if chunk.strip()), "").lstrip()
    is_table, is_json = suffix in (".csv", ".tsv"), suffix in (".json", ".jsonl", ".ndjson")
    may_be_json = is_json or not (is_table or _is_about_json(start.partition("\n")[0]))
    if may_be_json and re.match(r'\[\s*[{"\]]|\{[ \t]*\n\s*"', start):
        return _json_values(read_chunks(reopen(), subject, encoding), subject, in_array=start[0] == "[")
    lines = read_lines(reopen(), subject, encoding)
    if is_json or (may_be_json and re.match(r'\{\s*"', start)):
        return _json_lines(lines)
    head, is_table = list(islice(lines, TITLE_LINES)), is_table or bool(column)
    wanted = header_names(column, others, is_table=is_table)
    # Plain text may well have a line that looks like a header, so there only the first one counts.
    for at in islice((at for at, line in enumerate(head) if line.strip()), None if is_table else 1):
        end = at + 1
        while is_table and end < len(head) and "".join(head[at:end]).count('"') % 2:
            end += 1  # A name in quotes has a line break in it.
        for last in dict.fromkeys((end if end < len(head) else at + 1, at + 1)):
            if header := _header("".join(head[at:last]), wanted, surely_a_table=is_table):
                return _table(chain(head[last:], lines), last, *header, subject)
    if is_table and start:
        first = max(
            (next(csv.reader([start[:2000].partition("\n")[0]], delimiter=one)) for one in _DELIMITERS),
            key=len,
        )
        raise no_header(subject, column, first)
    return (
        Record(at, [("prompt", line.strip())])
        for at, line in enumerate(chain(head, lines), 1)
        if line.strip()
    )


def header_names(column: str | None, others: Sequence[str], *, is_table: bool = True) -> set[str]:
    return {column} if column else {"prompt", *others, *["instruction"] * is_table}


def no_header(subject: str, column: str | None, first: Sequence[str]) -> InputError:
    return InputError(
        f"{subject} has no column named {column or 'prompt'} in its first {TITLE_LINES} lines, "
        f"the first of which has {listed(first)}: name the right one with --column, or add a header."
    )


def table_record(line: int, names: list[str], written: Sequence[str], delimiter: str) -> Record | None:
    """Returns a row of a table, or None if it is blank or repeats the header."""
    cells, columns = [_trimmed(cell) for cell in written], max(at for at, name in enumerate(names, 1) if name)
    if not any(cells) or cells == names:
        return None
    fields: list[tuple[str, object]] = [pair for pair in zip(names, cells, strict=False) if all(pair)]
    has_more = any(cells[columns:])
    problem = "has more cells than the header: put it in quotes" if has_more and delimiter else ""
    kept = islice(zip_longest(names, written, fillvalue=""), len(cells) if has_more else columns)
    return Record(line, fields, problem, [*kept], delimiter)


def listed(names: Sequence[str]) -> str:
    """Lists keys or columns for an error message."""
    return ", ".join(name.strip()[:40] for name in names[:20]) + " and more" * (len(names) > 20)


def _is_about_json(line: str) -> bool:
    """Whether it is a prompt that only starts with JSON, as in: ["b", "a"] sort this list."""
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
    """Yields the items of an array, or a series of objects that may each span several lines."""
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


def _header(line: str, wanted: Collection[str], *, surely_a_table: bool) -> tuple[list[str], str] | None:
    for delimiter in _DELIMITERS if len(line) < 2**16 else "":
        try:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
        except csv.Error:
            continue
        names = [name.strip() for name in cells]
        if any(name.lower() in wanted for name in names) and (
            surely_a_table or f"{delimiter} " not in line or all(map(str.isidentifier, names))
        ):
            # With one column, spreadsheets leave unquoted whatever they would not have split on.
            return names, delimiter if len(names) > 1 else "\0"
    return None


def _table(
    lines: Iterator[str], skipped: int, names: list[str], delimiter: str, subject: str
) -> Iterator[Record]:
    csv.field_size_limit(MAX_PROMPT_BYTES)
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
        written = raw[0].removesuffix("\n").split(delimiter) if parsed is None else parsed
        if record := table_record(line, names, written, delimiter):
            yield record


def _trimmed(cell: str) -> str:
    """Strips surrounding space, but keeps the indent of text with several lines, which may be code."""
    return cell.strip("\n") if "\n" in cell.strip() else cell.strip()
