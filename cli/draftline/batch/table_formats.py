"""Writes rows of cells as CSV, TSV or .xlsx, so that a spreadsheet program never runs text as a formula."""

import csv
import datetime
import json
import math
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import regex

from draftline.batch.reader import TypedCell

LONGEST_CELL = 32_767
"""Excel's limit, in characters."""
MOST_SHEET_ROWS = 2**20

_CURRENCY = r"(?:R?\p{Sc}\s?)"
_NUMBER = regex.compile(
    r"(?!\+\d+(?: \d+)+$)"  # A telephone number, which a spreadsheet would garble.
    rf"[-+]\s?{_CURRENCY}?[.,]?\d(?:[.,'\u2019\u066b\u066c\p{{Zs}}]?\d)*(?:[eE][-+]?\d+|[.,][-\u2013]?)?"
    rf"\p{{Zs}}?(?:[%\u2030]|{_CURRENCY}|\p{{L}}{{1,3}}\.?)?"
)
"""A signed number as some country writes it, such as `-1.200,50 €` or `+1'200.5`."""


def as_text(value: object) -> str:
    if isinstance(value, TypedCell) and not value:  # A formula without a result.
        return str(value.value)
    return value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)


def csv_cell(value: object, delimiter: str) -> str:
    """A spreadsheet would run text such as `=1+2` as a formula, unless an apostrophe comes first."""
    text = (
        as_text(value).replace(".", ",") if isinstance(value, float) and delimiter == ";" else as_text(value)
    )
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) and not _NUMBER.fullmatch(text.strip(" "))
    return f"'{text}" if is_formula else text


def write_csv(path: Path, lines: Iterable[Sequence[object]], delimiter: str) -> None:
    # Without the byte-order mark, Excel would not take it for UTF-8.
    with path.open("w", encoding="utf-8-sig", errors="replace", newline="") as file:
        writer = csv.writer(file, delimiter=delimiter)
        writer.writerows([csv_cell(value, delimiter) for value in line] for line in lines)


def write_workbook(path: Path, lines: Iterable[Sequence[object]]) -> None:
    from xlsxwriter import Workbook  # Slow to import.
    from xlsxwriter.exceptions import FileCreateError

    book = Workbook(path, {"constant_memory": True, "use_zip64": True})
    sheet = book.add_worksheet()
    sheet.freeze_panes(1, 0)

    @cache
    def style(number_format: str) -> Any:
        return book.add_format({"num_format": number_format})

    for row, line in enumerate(lines):
        if not row:
            sheet.set_column(0, len(line) - 1, 20)
        for column, cell in enumerate(line):
            value, shown = (cell.value, cell.number_format) if isinstance(cell, TypedCell) else (cell, "")
            if isinstance(value, bool):
                sheet.write_boolean(row, column, value)
            elif isinstance(value, datetime.date | datetime.time | datetime.timedelta):
                sheet.write_datetime(row, column, value, style(shown))
            elif isinstance(value, int | float) and (shown or _fits_a_cell(value)):
                sheet.write_number(row, column, value, style(shown or "General"))
            elif text := as_text(value).encode(errors="replace").decode()[:LONGEST_CELL]:
                if text.startswith("<r>"):  # XlsxWriter would take this for its own markup.
                    sheet.write_rich_string(row, column, text[:1], text[1:2], text[2:])
                else:
                    sheet.write_string(row, column, text)
    try:
        book.close()
    except FileCreateError as error:
        raise error.args[0] from None


def _fits_a_cell(number: float) -> bool:
    """Excel keeps 15 digits, so a longer whole number, such as an id, is written as text."""
    return abs(number) < 10**15 if isinstance(number, int) else math.isfinite(number)
