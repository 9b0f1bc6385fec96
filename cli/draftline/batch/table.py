"""`batch --table`: the input's own columns, with the answers beside them, as Excel opens it."""

import csv
import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from draftline.batch.results import Result, Results
from draftline.batch.rows import Row, Rows
from draftline.errors import InputError, RunError, brief
from draftline.reporting import Reporter
from draftline.settings.schema import Settings

_LONGEST_CELL = 32_767
"""Excel's limit."""
_MOST_COLUMNS = 500
"""How many of the answers' fields get a column. Any others are only in the answer's own column."""
_NEGATIVE = re.compile(r"-\d+([.,]\d+)?(e[-+]?\d+)?")

_Column = tuple[str, int]
"""A name, and how many columns of that name come before it."""


def check_table(path: Path, source: Path, output: Path, *, overwrite: bool) -> None:
    """Refuses a table that cannot or must not be written, before any prompt is answered."""
    if str(path) == "-" or path.suffix.lower() in (".xlsx", ".xls", ".ods") or path.is_dir():
        raise InputError(
            f"--table writes CSV, which spreadsheets open: name a .csv or .tsv file, not {path}."
        )
    if any(path.resolve() == other.resolve() for other in (source, output)):
        raise InputError("The table needs a file of its own: name another with --table.")
    if not os.access(path.resolve().parent, os.W_OK):
        raise InputError(f"The table {path} cannot be written: check its folder.")
    if path.exists() and not (overwrite or (output.exists() and _has_answers(path))):
        raise InputError(
            f"{path} exists, and is not from this batch: choose another --table, or add --overwrite."
        )


def _has_answers(path: Path) -> bool:
    """Whether the file's header has our column of answers, as the table of an earlier run does."""
    with suppress(OSError), path.open("rb") as file:
        return bool(re.search(rb"[,;\t](draftline\.)?answer(?![^,;\t\r\n])", file.read(2**16)))
    return False


def write_table(path: Path, rows: Rows, results: Results, settings: Settings, reporter: Reporter) -> None:
    """The rows are read twice, first for the columns, so that memory does not grow with their number."""
    own: dict[_Column, None] = {}
    added: dict[str, None] = {"answer": None}
    delimiter, has_errors = "\t" if path.suffix.lower() == ".tsv" else ",", False
    for row, result in zip(rows, results.read(), strict=True):
        own |= dict.fromkeys(_own_cells(row))
        added |= dict.fromkeys(_added_cells(row, result, settings)) if len(added) < _MOST_COLUMNS else {}
        has_errors |= bool(_problem(result))
        # Where a comma is the decimal mark, Excel writes semicolons and expects them back.
        delimiter = ";" if delimiter == "," and row.record and row.record.delimiter == ";" else delimiter

    def lines() -> Iterator[list[object]]:
        taken = {name.strip().lower() for name, _ in own}
        new = [
            f"draftline.{name}" if name.lower() in taken else name
            for name in (*added, *["error"] * has_errors)
        ]
        yield [*(name for name, _ in own), *new]
        for row, result in zip(rows, results.read(), strict=True):
            cells, more = _own_cells(row), _added_cells(row, result, settings)
            yield [*map(cells.get, own), *map(more.get, added), *[_problem(result)] * has_errors]

    partial, longest = path.resolve().with_name(f".{path.name}.{os.getpid()}"), 0
    try:
        # Without the byte-order mark, Excel would not take it for UTF-8.
        with partial.open("w", encoding="utf-8-sig", errors="replace", newline="") as file:
            writer = csv.writer(file, delimiter=delimiter)
            for line in lines():
                writer.writerow(texts := [_cell(value, delimiter) for value in line])
                longest = max(longest, *map(len, texts))
        partial.replace(path.resolve())
    except OSError as error:
        raise RunError(
            f"The table {path} could not be written ({brief(error)}): mend that, and rerun."
        ) from error
    finally:
        partial.unlink(missing_ok=True)
    if longest > _LONGEST_CELL:
        reporter.note(
            f"A cell of {path} has {longest:,} characters, and Excel holds only {_LONGEST_CELL:,} in one."
        )


def _own_cells(row: Row) -> dict[_Column, object]:
    cells: dict[_Column, object] = {}
    for name, value in row.record.cells if row.record else ():
        cells[name, sum(known == name for known, _ in cells)] = value
    return cells


def _added_cells(row: Row, result: Result, settings: Settings) -> dict[str, object]:
    cells: dict[str, object] = {"answer": result.get("text")}
    cells |= {f"answer {at}": text for at, text in enumerate(result.get("turns", ())[:-1], 1)}
    if result.get("tool_calls"):
        cells["tool_calls"] = result["tool_calls"]
    if settings.json_schema or row.options.get("json_schema"):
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


def _cell(value: object, delimiter: str) -> str:
    """A spreadsheet would run text such as `=1+2` as a formula, unless an apostrophe comes first."""
    text = value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)
    text = text.replace(".", ",") if isinstance(value, float) and delimiter == ";" else text
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) and not _NEGATIVE.fullmatch(text)
    return f"'{text}" if is_formula else text
