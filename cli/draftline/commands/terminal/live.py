"""Streams a reply to a terminal as Markdown."""

import time
from collections.abc import Iterable

from rich.console import Console

from draftline.commands.terminal.drafts import spaced
from draftline.commands.terminal.escape import inert
from draftline.commands.terminal.markdown import Markdown, Rows
from draftline.commands.terminal.screen import Screen
from draftline.engine.reply import Piece

_DRAWING_SHARE = 0.015
"""At most this share of the time goes to redrawing unfinished lines. Finished lines are always drawn."""


def write_markdown(pieces: Iterable[Piece], console: Console) -> None:
    screen, markdown = Screen(console), Markdown(console, max(console.width - 1, 8))
    line, thinking, due = "", False, 0.0
    final: Rows = []

    def draw(changing: Rows) -> None:
        screen.draw(final, changing)
        final.clear()

    try:
        for piece in spaced(pieces):
            *ended, rest = inert(piece.text.replace("\r", "")).split("\n")
            for text in ended:
                final += markdown.line(line + text, thinking=thinking if line else piece.thinking)
                line, markdown.width = "", max(console.width - 1, 8)
            line, thinking = line + rest, piece.thinking
            # A round's tokens come all at once, so wait for its last, which is the main model's own.
            if final or (piece.source is None and time.perf_counter() >= due):
                began = time.perf_counter()
                draw(markdown.peek(line, thinking=thinking))
                due = began + (time.perf_counter() - began) / _DRAWING_SHARE
    finally:
        final += markdown.line(line, thinking=thinking) if line else []
        final += markdown.end()
        draw([])
