"""Prints an answer with each token marked by the drafter that proposed it, for `--show-drafts`."""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

from rich.console import Console
from rich.segment import Segment, Segments
from rich.text import Text

from draftline.commands.terminal.escape import inert
from draftline.engine.reply import Piece, Reply


class _Look(NamedTuple):
    label: str
    colour: str
    brackets: str


_LOOKS = {
    "model": _Look("draft model", "green", "[]"),
    "repeats": _Look("repeated text", "cyan", "{}"),
    "phrases": _Look("phrase pool", "magenta", "<>"),
    "copies": _Look("copied text", "bright_cyan", "\\/"),
    "prediction": _Look("prediction", "yellow", "()"),
    "grammar": _Look("grammar", "blue", "||"),
}


def label(drafter: str) -> str:
    return _LOOKS[drafter].label


def has_colour(console: Console) -> bool:
    return console.is_terminal and not console.no_color and console.color_system is not None


def marked(pieces: Iterable[Piece], *, coloured: bool) -> Iterator[Text]:
    """Yields the text in its drafters' colours. Without colours, each drafter's runs go in its brackets."""
    for source, run in groupby(pieces, key=lambda piece: piece.source):
        look = _LOOKS.get(source or "")
        if look and not coloured:
            yield Text(look.brackets[0])
        for text, _, thinking in run:
            style = f"{look.colour if look and coloured else ''} {'dim' if thinking else ''}".strip()
            yield Text(inert(text.replace("\r", "")), style=style)
        if look and not coloured:
            yield Text(look.brackets[1])


def legend(reply: Reply, *, coloured: bool) -> Text:
    entries = [Text(f"main model {reply.generated_tokens - reply.accepted}")]
    for name, look in _LOOKS.items():
        if name in ("prediction", "grammar") and name not in reply.drafters:
            continue
        counts = reply.drafters.get(name, {"accepted": 0, "drafted": 0})
        entry = Text().join(marked([Piece(look.label, name)], coloured=coloured))
        entries.append(entry.append(f" {counts['accepted']} of {counts['drafted']}"))
    return Text("Tokens from: ") + Text(", ").join(entries)


def spaced(pieces: Iterable[Piece]) -> Iterator[Piece]:
    """Yields the pieces, with a blank line between the thinking and the answer."""
    thinking = False
    for piece in pieces:
        if thinking and not piece.thinking:
            yield Piece("\n\n", None)
        thinking = piece.thinking
        yield piece


def write_marked(pieces: Iterable[Piece], console: Console) -> None:
    """Print the pieces as they come, marked by drafter and with the thinking dimmed."""
    last = "\n"
    try:
        for text in marked(spaced(pieces), coloured=has_colour(console)):
            # Print it as a segment, or Rich would wrap it and expand its tabs.
            console.print(Segments([Segment(text.plain, console.get_style(text.style))]), crop=False)
            last = text.plain
    finally:
        if not last.endswith("\n"):
            console.print()
