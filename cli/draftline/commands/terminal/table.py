"""Prints tables and bar charts on standard output."""

import sys
from collections.abc import Sequence

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from draftline.commands.terminal.escape import inert

_UNWRAPPED = 10_000
_BAR_CELLS = 30


def print_table(headings: Sequence[str], rows: Sequence[Sequence[str]], *, figures: bool = True) -> None:
    """Print a table whose first column names the rows. With `figures`, the others are aligned right."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column, heading in enumerate(headings):
        table.add_column(
            Text(inert(heading)), justify="right" if column and figures else "left", overflow="fold"
        )
    for row in rows:
        table.add_row(*(Text(inert(cell)) for cell in row))
    _console().print(table)


def print_chart(title: str, bars: Sequence[tuple[str, float, str]], full: float | None = None) -> None:
    """Each bar has a name, a size and a caption. The size that fills the chart is `full`, or the largest."""
    if not bars:
        return
    console = _console()
    full = full or max(size for _, size, _ in bars) or 1
    block = "#" if console.options.ascii_only else "█"
    names = max(len(name) for name, _, _ in bars)
    console.print(Text(f"\n{title}", style="bold"))
    for name, size, caption in bars:
        bar = block * round(_BAR_CELLS * size / full)
        console.print(Text.assemble(f"  {name:>{names}} ", (bar, "cyan"), f" {caption}"))


def _console() -> Console:
    return Console() if sys.stdout.isatty() else Console(force_terminal=False, width=_UNWRAPPED)
