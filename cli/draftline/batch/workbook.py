"""Reads the rows of an .xlsx sheet. Memory does not grow with their number."""

import datetime
import pickle
import re
import sqlite3
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from itertools import islice, takewhile
from typing import IO, Any
from xml.etree.ElementTree import iterparse

from openpyxl.cell.read_only import ReadOnlyCell
from openpyxl.cell.text import Text
from openpyxl.reader.excel import ExcelReader
from openpyxl.utils.escape import unescape
from openpyxl.worksheet._reader import FORMULA_TAG, VALUE_TAG, WorkSheetParser
from openpyxl.xml.constants import SHARED_STRINGS, SHEET_MAIN_NS

from draftline.batch.reader import (
    TITLE_LINES,
    Record,
    TypedCell,
    header_names,
    listed,
    no_header,
    table_record,
)
from draftline.errors import InputError, brief, suggestion
from draftline.reporting import Reporter

_Cell = tuple[str, object, str]
"""A cell's text, its value, and its number format."""
_FORMAT_PART = re.compile(r'\[[^]]*\]|[_*].|("[^"]*"|\\.|.)')
"""Finds a number format's signs and literal texts, and passes over its colours, locale and padding."""


@contextmanager
def opened_sheet(
    file: IO[bytes], subject: str, name: str | None, reporter: Reporter
) -> Iterator[Callable[[str | None, Sequence[str]], Iterator[Record]]]:
    """Parses a sheet once, into a temporary database. Yields a function that reads its records from there."""

    def records(column: str | None, others: Sequence[str]) -> Iterator[Record]:
        lines = (
            (line, [TypedCell.of(*cell) for cell in pickle.loads(cells)])
            for line, cells in store.execute("SELECT * FROM rows ORDER BY rowid")
        )
        wanted, first = header_names(column, others), None
        for _, cells in islice(lines, TITLE_LINES):
            names = [cell.strip() for cell in cells]
            if any(one.lower() in wanted for one in names):
                return filter(None, (table_record(line, names, cells, "") for line, cells in lines))
            first = first or names
        raise no_header(where, column, first or ["nothing"])

    with closing(sqlite3.connect("")) as store:
        store.executescript("CREATE TABLE strings(text); CREATE TABLE rows(line, cells);")
        try:
            with warnings.catch_warnings(action="ignore"):  # About features that it would lose on saving.
                (reader := _Reader(file, store)).read()
                sheet = _choose(sheets := reader.wb.worksheets, name, subject)
                parser = _Parser(sheet, reader.shared_strings)
                store.executemany("INSERT INTO rows VALUES (?, ?)", parser.rows())
        except InputError:
            raise
        except Exception as error:  # A damaged workbook can fail in the ZIP, in the XML or in openpyxl.
            raise InputError(
                f"{subject} is not a readable workbook ({brief(error)}): save it as .xlsx or CSV."
            ) from None
        where = f"{subject} (sheet {sheet.title}, which --sheet can change)" if sheets[1:] else subject
        if parser.uncomputed:
            reporter.note(
                f"{subject} has formulas without a saved result, as in {parser.uncomputed}. They count as "
                "empty: open and save it in a spreadsheet program to compute them."
            )
        yield records


def _choose(sheets: Sequence[Any], name: str | None, subject: str) -> Any:
    if name is None:
        return next((sheet for sheet in sheets if sheet.sheet_state == "visible"), sheets[0])
    for sheet in sheets:
        if sheet.title.strip().casefold() == name.strip().casefold():
            return sheet
    titles = [sheet.title for sheet in sheets]
    advice = suggestion(name, titles, "choose one")
    raise InputError(f"{subject} has no sheet named {name}, only {listed(titles)}: {advice}")


class _SharedStrings:
    """A workbook keeps all its text in one table, which openpyxl would hold in memory."""

    def __init__(self, store: sqlite3.Connection) -> None:
        self._store = store

    def load(self, source: IO[bytes]) -> None:
        _, root = next(events := iterparse(source, ("start", "end")))
        for event, node in events:
            if event == "end" and node.tag == f"{{{SHEET_MAIN_NS}}}si":
                self._store.execute("INSERT INTO strings VALUES (?)", [Text.from_tree(node).content])
                root.clear()

    def __getitem__(self, index: int) -> str:
        return str(self._store.execute("SELECT text FROM strings WHERE rowid = ?", [index + 1]).fetchone()[0])


class _Reader(ExcelReader):  # type: ignore[misc]
    def __init__(self, file: IO[bytes], store: sqlite3.Connection) -> None:
        super().__init__(file, read_only=True, data_only=True, keep_links=False)
        self.shared_strings = _SharedStrings(store)

    def read_strings(self) -> None:
        if part := self.package.find(SHARED_STRINGS):
            with self.archive.open(part.PartName[1:]) as source:
                self.shared_strings.load(source)


class _Parser(WorkSheetParser):  # type: ignore[misc]
    """Unlike a read-only sheet, it does not trust the size that the file states, which is often wrong."""

    def __init__(self, sheet: Any, strings: _SharedStrings) -> None:
        book = sheet.parent
        formats = {"date_formats": book._date_formats, "timedelta_formats": book._timedelta_formats}
        super().__init__(sheet._get_source(), strings, data_only=True, epoch=book.epoch, **formats)
        self._sheet, self.uncomputed = sheet, ""

    def rows(self) -> Iterator[tuple[int, bytes]]:
        for line, parsed in self.parse():
            self.row_dimensions.clear()
            if cells := {column: cell for column, cell in parsed if cell[1] is not None}:
                yield line, pickle.dumps([cells.get(at + 1, ("", "", "")) for at in range(max(cells))])

    def parse_cell(self, element: Any) -> tuple[int, _Cell]:
        cell = ReadOnlyCell(self._sheet, **super().parse_cell(element))
        formula = element.find(FORMULA_TAG)
        if formula is not None and not element.findtext(VALUE_TAG) and element.get("t") != "str":
            self.uncomputed = self.uncomputed or cell.coordinate
            return cell.column, ("", f"={formula.text or ''}", "")
        value = unescape(cell.value) if isinstance(cell.value, str) else cell.value
        return cell.column, (_as_text(value, cell.number_format), value, cell.number_format)


def _as_text(value: object, number_format: str) -> str:
    """Dates are written as in ISO 8601, and numbers keep the leading zeros of a format such as `00000`."""
    if isinstance(value, datetime.datetime):
        return value.isoformat(" ").removesuffix(" 00:00:00")
    if isinstance(value, bool):
        return str(value).upper()
    if not isinstance(value, int | float):
        return "" if value is None else str(value).replace("\r\n", "\n")
    parts = [*takewhile(lambda part: part != ";", filter(None, _FORMAT_PART.findall(number_format)))]
    signs = "".join(part for part in parts if len(part) == 1)
    if re.fullmatch(r"[-() +]*0[-() 0#]*[0#][-() ]*", signs) and value >= 0 and value % 1 == 0:
        places = sum(part in "0#" for part in parts)
        digits = f"{int(value):0{places}}"
        shown = iter([digits[: len(digits) - places + 1], *digits[len(digits) - places + 1 :]])
        return "".join(next(shown) if part in "0#" else part.strip('\\"') for part in parts)
    if "%" in signs:
        return f"{value * 100:.15g}%"
    return str(value) if isinstance(value, int) else f"{value:.15g}"
