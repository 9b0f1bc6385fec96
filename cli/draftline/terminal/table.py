"""A table of text on standard output."""

import sys
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from draftline.terminal.escape import inert

_UNWRAPPED = 10_000


def print_table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    """The first column names the row, and the others hold figures."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column, heading in enumerate(headings):
        table.add_column(heading, justify="right" if column else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(inert(cell)) for cell in row))
    console = Console() if sys.stdout.isatty() else Console(force_terminal=False, width=_UNWRAPPED)
    console.print(table)
