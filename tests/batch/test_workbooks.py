"""Excel workbooks, in and out."""

import datetime
import json
import tracemalloc

import openpyxl
import pytest
import xlsxwriter

from draftline import InputError
from draftline.batch.reader import TypedCell
from draftline.batch.rows import open_rows
from draftline.batch.table_formats import write_workbook
from tests.rigs.process import assert_refused, draftline, json_of


@pytest.fixture
def book(tmp_path):
    with xlsxwriter.Workbook(path := tmp_path / "in.xlsx") as book:
        book.add_worksheet("Old").hide()
        (sheet := book.add_worksheet("Orders")).activate()
        sheet.write_column(0, 0, ["Orders in March"])
        sheet.write_row(2, 0, ["prompt", "zip", "sku", "day", "total", "paid"])
        sheet.write_string(3, 0, "=Why?")
        sheet.write_number(3, 1, 501, book.add_format({"num_format": "00000"}))
        sheet.write_string(3, 2, "007")
        sheet.write_datetime(3, 3, datetime.date(2026, 3, 1), book.add_format({"num_format": "dd/mm/yyyy"}))
        sheet.write_formula(3, 4, "=0.1+0.2", value=0.1 + 0.2)
        sheet.write_boolean(3, 5, True)
        sheet.write_string(5, 0, "two\nlines, é")
        book.add_worksheet("Notes").write_column(0, 0, ["prompt", "Other"])
    return path


def prompts(path, **options):
    with open_rows(path, **options) as rows:
        return [row.prompt for row in rows]


def test_cells_are_read_as_they_are_shown_from_the_first_visible_sheet_or_the_named_one(book):
    assert prompts(book) == ["=Why?", "two\nlines, é"]
    assert prompts(book, template="{zip} {sku} {day} {total} {paid}")[0] == "00501 007 2026-03-01 0.3 TRUE"
    assert prompts(book, sheet="notes") == ["Other"]
    with pytest.raises(InputError, match=r"no sheet named Order.*Orders"):
        prompts(book, sheet="Order")


def test_a_sheet_is_refused_for_a_file_that_has_none(tmp_path):
    (path := tmp_path / "a.csv").write_text("prompt\nHi\n")
    with pytest.raises(InputError, match="--sheet"):
        prompts(path, sheet="Orders")


def test_the_table_keeps_types_and_formats_and_its_text_is_never_a_formula(book, main_gguf, kernels):
    schema = {"properties": {"n": {"const": 10**17}, "f": {"const": "=1+1"}}, "required": ["n", "f"]}
    table = book.with_name("out.xlsx")
    command = ("batch", book, "-m", main_gguf, "--table", table, "--json-schema", json.dumps(schema))
    assert [json_of(*command)["answered"] for _ in range(2)] == [2, 0]
    header, first, second = (saved := openpyxl.load_workbook(table)).active.rows
    assert [cell.value for cell in header] == [
        "prompt",
        "zip",
        "sku",
        "day",
        "total",
        "paid",
        "answer",
        "n",
        "f",
    ]
    assert [(cell.value, cell.data_type) for cell in (*first[:6], *first[7:], second[0])] == [
        ("=Why?", "s"),
        (501, "n"),
        ("007", "s"),
        (datetime.datetime(2026, 3, 1), "d"),
        (pytest.approx(0.3), "n"),
        (True, "b"),
        (str(10**17), "s"),
        ("=1+1", "s"),
        ("two\nlines, é", "s"),
    ]
    assert (first[1].number_format, first[3].number_format) == ("00000", "dd/mm/yyyy")
    first[6].value = "My correction"
    saved.save(table)
    assert_refused(draftline(*command), "edited")


def test_any_text_comes_back_from_a_workbook(tmp_path):
    texts = ["a\x1b[0m\x07", "<r>x</r>", "_x0041_", "http://example.org", "1e5", "<&>\U0001f600"]
    write_workbook(path := tmp_path / "t.xlsx", [["prompt"], *([text] for text in texts)])
    assert prompts(path) == texts


def test_memory_does_not_grow_with_the_rows(tmp_path):
    def peak(count):
        texts = [f"{n} {'é' * 7000}" for n in range(count)]
        with xlsxwriter.Workbook(source := tmp_path / "in.xlsx") as book:  # With shared strings, as Excel's.
            book.add_worksheet().write_column(0, 0, ["prompt", *texts])
        tracemalloc.start()
        with open_rows(source) as rows:
            write_workbook(tmp_path / "out.xlsx", ([row.prompt] for row in rows))
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    # The further rows hold 19 MB. A peak moves by about 0.6 MB with the timing of the garbage collector.
    assert peak(3000) - peak(300) < 2e6


def test_a_number_keeps_the_zeros_of_its_format_and_only_a_true_percentage_is_scaled(tmp_path):
    shown = {'0"%"': "5", r"0\%": "5", "0.0%": "500%", "#,##0.00": "5", "General": "5", "0#####": "000005"}
    shown |= dict.fromkeys(["00000_)", "[$-409]00000", "00000;-00000"], "00005")
    shown |= {r"000\.000\-00": "000.000-05", '"ID-"0000': "ID-0005"}
    write_workbook(path := tmp_path / "t.xlsx", [["prompt"], *([TypedCell.of("5", 5, one)] for one in shown)])
    assert prompts(path) == [*shown.values()]
