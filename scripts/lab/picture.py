"""`scripts/bench picture`: a real run with `--show-drafts`, as the SVG in the README."""

import shlex
from html import escape
from typing import Annotated

import typer
from rich.console import Console
from rich.segment import Segment
from rich.text import Text

from draftline.commands.options import for_engine, with_options
from draftline.commands.terminal import drafts
from draftline.commands.terminal.answer import summary
from draftline.commands.terminal.reporter import TerminalReporter
from draftline.engine.engine import Engine

_COLUMNS, _CELL, _ROW, _MARGIN = 96, 8.5, 19, 16
_COLOURS = {"green": "#7ee787", "cyan": "#79c0ff", "magenta": "#f79bf0"}


@with_options(["threads", "offline"])
def picture(profile: str | None, flags: dict[str, object], prompt: Annotated[str, typer.Argument()]) -> None:
    """Print an SVG of one greedy answer."""
    with Engine(profile, reporter=TerminalReporter(), **for_engine(flags)) as engine:
        stream = engine.stream(prompt, temperature=0)
        answer = Text().join(drafts.marked(stream.pieces(), coloured=True))
    command = Text(f"$ draftline run --show-drafts --temp 0 {shlex.quote(prompt)}")
    ending = [drafts.legend(stream.reply, coloured=True), Text(summary(stream.reply))]
    console = Console(width=_COLUMNS)
    rows = Text("\n").join([command, answer, *ending]).wrap(console, _COLUMNS)
    size = f'width="{_COLUMNS * _CELL + 2 * _MARGIN:.0f}" height="{len(rows) * _ROW + 2 * _MARGIN}"'
    font = 'font-family="monospace" font-size="14" fill="#e6edf3"'
    print(f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>')
    print(f'<rect {size} rx="8" fill="#161b22"/>')
    for number, row in enumerate(rows, 1):
        spans = ""
        for text, style, _ in Segment.simplify(row.render(console)):
            colour = _COLOURS.get(style.color.name) if style and style.color else None
            spans += f'<tspan fill="{colour}">{escape(text)}</tspan>' if colour else escape(text)
        print(f'<text x="{_MARGIN}" y="{_MARGIN + number * _ROW - 5}" xml:space="preserve">{spans}</text>')
    print("</svg>")
