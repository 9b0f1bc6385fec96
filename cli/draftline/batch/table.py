"""`batch --table`: the input's own columns, with the answers beside them.

A file is replaced only if this batch wrote it and nobody has changed it since. To know that, the digest of
each table is kept in a hidden file beside the results.
"""

import csv
import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import zip_longest
from pathlib import Path

from draftline.batch.matching import Matching
from draftline.batch.results import Result, Results
from draftline.batch.rows import Row, Rows
from draftline.batch.table_formats import (
    LONGEST_CELL,
    MOST_SHEET_ROWS,
    as_text,
    csv_cell,
    write_csv,
    write_workbook,
)
from draftline.errors import InputError, RunError, brief
from draftline.reporting import Reporter
from draftline.settings.schema import Settings
from draftline.text.files import MAX_PROMPT_BYTES

_MOST_COLUMNS = 500
"""How many of the answers' fields get a column. Any others are only in the answer's own column."""

_Column = tuple[str, int]
"""A name, and how many columns of that name come before it."""


def check_table_path(path: Path, source: Path, output: Path) -> None:
    if str(path) == "-" or path.suffix.lower() in (".xls", ".xlsm", ".xlsb", ".ods", ".numbers"):
        raise InputError(f"--table cannot write {path}: name an .xlsx, .csv or .tsv file.")
    if path.exists() and not path.is_file():
        raise InputError(f"The table {path} is not a plain file: name an .xlsx, .csv or .tsv file.")
    if any(path.resolve() == other.resolve() for other in (source, output)):
        raise InputError("The table needs a file of its own: name another with --table.")
    if not os.access(path.resolve().parent, os.W_OK):
        raise InputError(f"The table {path} cannot be written: check its folder.")


class Table:
    def __init__(self, path: Path, rows: Rows, results: Results, settings: Settings) -> None:
        self._path, self._rows, self._results, self._settings = path, rows, results, settings
        self._is_workbook = path.suffix.lower() == ".xlsx"
        self._record = results.hidden_file("tables")
        self._replaceable: str | None = None
        self._may_be_edited = False

    def claim(self, matching: Matching, rows: int, *, overwrite: bool) -> None:
        """Refuses a table that must not be written, before any prompt is answered."""
        if self._is_workbook and rows >= MOST_SHEET_ROWS:
            raise InputError(f"A sheet holds {MOST_SHEET_ROWS - 1:,} rows and a header: use a .csv table.")
        self._replaceable = digest = _digest(self._path)
        if not digest or overwrite or digest in self._written():
            return
        if self._record.exists() or not self._repeats_the_results(matching):
            raise InputError(
                f"{self._path} is not from this batch, or has been edited since: move it away, or choose "
                "another --table. --overwrite replaces it too, but answers every row again."
            )
        if self._may_be_edited:
            shutil.copy(self._path, copy := self._path.with_name(f"{self._path.name}.replaced"))
            Reporter().note(f"{self._path} has rows that the input no longer has, so a copy is in {copy}.")
        self._remember(digest)

    def write(self, reporter: Reporter) -> None:
        """The rows are read twice, first for the columns, so that memory does not grow with their number."""
        own: dict[_Column, None] = {}
        added: dict[str, None] = {"answer": None}
        path, delimiter = self._path, "\t" if self._path.suffix.lower() == ".tsv" else ","
        has_errors, longest = False, 0
        for row, result, cells, more in self._cells():
            own |= dict.fromkeys(cells)
            added |= dict.fromkeys(more) if len(added) < _MOST_COLUMNS else {}
            has_errors |= bool(_problem(result))
            longest = max(longest, *(len(as_text(cell)) for cell in (*cells.values(), *more.values())))
            # Where a comma is the decimal mark, Excel writes semicolons and expects them back.
            delimiter = ";" if delimiter == "," and row.record and row.record.delimiter == ";" else delimiter

        def lines() -> Iterator[list[object]]:
            taken, new = {name.strip().lower() for name, _ in own}, (*added, *["error"] * has_errors)
            yield [*(name for name, _ in own), *(f"draftline.{n}" if n.lower() in taken else n for n in new)]
            for _, result, cells, more in self._cells():
                yield [*map(cells.get, own), *map(more.get, added), *[_problem(result)] * has_errors]

        partial = path.resolve().with_name(f".{path.name}.{os.getpid()}")
        try:
            write_workbook(partial, lines()) if self._is_workbook else write_csv(partial, lines(), delimiter)
            if _digest(path) not in (None, self._replaceable):
                raise InputError(
                    f"{path} was changed during the batch, so it is left alone. The answers are kept: "
                    "rerun with another --table."
                )
            self._remember(_digest(partial))
            with suppress(OSError):
                shutil.copymode(path, partial)
            partial.replace(path.resolve())
        except OSError as error:
            raise RunError(
                f"The table {path} could not be written ({brief(error)}): mend that, and rerun."
            ) from error
        finally:
            partial.unlink(missing_ok=True)
        if longest > LONGEST_CELL:
            reporter.note(
                f"A cell of {path} has {longest:,} characters, and Excel holds only {LONGEST_CELL:,} in one."
                + f" It is cut there. Whole answers are in {self._results.path}." * self._is_workbook
            )

    def _cells(self) -> Iterator[tuple[Row, Result, dict[_Column, object], dict[str, object]]]:
        for row, result in zip(self._rows, self._results.ordered, strict=True):
            has_schema = bool(self._settings.json_schema or row.options.get("json_schema"))
            yield row, result, _own_cells(row), _added_cells(result, has_schema=has_schema)

    def _written(self) -> list[str]:
        return self._record.read_text(errors="replace").split() if self._record.exists() else []

    def _remember(self, digest: str | None) -> None:
        if digest not in self._written():
            with self._record.open("a") as file:
                print(digest, file=file)

    def _repeats_the_results(self, matching: Matching) -> bool:
        """Whether a CSV table with no recorded digest holds only what the results and the input hold."""

        def key(cells: Iterable[object]) -> int:
            return hash(tuple(filter(None, (csv_cell(cell, delimiter).lstrip("'") for cell in cells))))

        csv.field_size_limit(MAX_PROMPT_BYTES)
        with (
            suppress(OSError, ValueError, csv.Error),
            self._path.open(encoding="utf-8-sig", newline="") as file,
        ):
            first = file.readline()
            delimiter = max(",;\t", key=first.count)
            file.seek(0)
            header = next(lines := csv.reader(file, delimiter=delimiter), [])
            start = header.index("draftline.answer" if "draftline.answer" in header else "answer")
            names = [name.removeprefix("draftline.") for name in header[start:]]
            columns = [(name, header[:at].count(name)) for at, name in enumerate(header[:start])]
            inputs = {key(map(_own_cells(row).get, columns)) for row in self._rows}
            filled = {"answer"}
            for line, entry in zip_longest(lines, self._results.ordered.entries()):
                if not (line and entry):
                    return False
                offset, result = entry
                cells = _added_cells(result, has_schema=True) | {"error": _problem(result)}
                has_row = matching.row_at(self._results.ordered, offset)
                is_known = key(line[:start]) in inputs
                if key(line[start:]) != key(map(cells.get, names)) or (has_row and not is_known):
                    return False
                self._may_be_edited |= not is_known  # Its row has changed, so there is nothing to compare.
                filled |= cells.keys()
            return lines.line_num > 1 and filled >= {*names}
        return False


def _digest(path: Path) -> str | None:
    """Returns None for a file that is absent or empty, as replacing that loses nothing."""
    if not (path.exists() and path.stat().st_size):
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _own_cells(row: Row) -> dict[_Column, object]:
    cells: dict[_Column, object] = {}
    for name, value in row.record.cells if row.record else ():
        cells[name, sum(known == name for known, _ in cells)] = value
    return cells


def _added_cells(result: Result, *, has_schema: bool) -> dict[str, object]:
    cells: dict[str, object] = {"answer": result.get("text")}
    cells |= {f"answer {at}": text for at, text in enumerate(result.get("turns", ())[:-1], 1)}
    if result.get("tool_calls"):
        cells["tool_calls"] = result["tool_calls"]
    if has_schema:
        with suppress(ValueError, RecursionError):
            if isinstance(value := json.loads(result.get("text", "")), dict):
                for name, item in _flattened(value):
                    cells[f"answer.{name}" if name in ("answer", "error") else name] = item
    return cells


def _flattened(value: dict[str, object], prefix: str = "") -> Iterator[tuple[str, object]]:
    for name, item in value.items():
        yield from _flattened(item, f"{prefix}{name}.") if isinstance(item, dict) else [(prefix + name, item)]


def _problem(result: Result) -> str:
    cuts = {
        "length": "The answer was cut short by --max-tokens.",
        "context": "The answer was cut short by --ctx-size.",
    }
    return str(result.get("error") or cuts.get(result.get("finish_reason", ""), ""))
