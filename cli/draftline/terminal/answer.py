"""The answer on standard output, and its one-line summary."""

import json
import sys
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

from rich.console import Console

from draftline.reply import Reply
from draftline.settings.schema import Settings
from draftline.terminal import drafts
from draftline.terminal.escape import inert
from draftline.terminal.reporter import TerminalReporter

if TYPE_CHECKING:
    from draftline.stream import Stream


def deliver(stream: "Stream", settings: Settings, reporter: TerminalReporter) -> Reply:
    """Drafts are marked in the answer only on a terminal. Otherwise a marked copy goes to standard error."""
    pieces: list[drafts.Piece] = []

    def texts() -> Iterator[str]:
        for text in stream:
            pieces.append((text, stream.source))
            yield text

    in_place = settings.show_drafts and sys.stdout.isatty() and not settings.json
    if in_place:
        drafts.write_marked(((text, stream.source) for text in stream), Console())
    elif settings.json:
        list(texts())
        print(json.dumps(stream.reply.to_dict()), flush=True)
    else:
        write_answer(texts())
    if settings.show_drafts:
        drafts.write_marked(pieces, reporter.console)
        coloured = drafts.has_colour(Console() if in_place else reporter.console)
        reporter.console.print(drafts.legend(stream.reply, coloured=coloured), soft_wrap=True)
    return stream.reply


def write_answer(pieces: Iterable[str]) -> None:
    """Write each piece as it comes, and end the last line. A pipe gets the model's text untouched."""
    on_terminal = sys.stdout.isatty()
    last = "\n"
    try:
        for last in pieces:
            sys.stdout.write(inert(last.replace("\r", "")) if on_terminal else last)
            sys.stdout.flush()
    finally:
        if not last.endswith("\n"):
            print(flush=True)


def summary(reply: Reply) -> str:
    speed = f"{reply.tokens_per_second:.1f}" if reply.decode_seconds else "n/a"
    rate = f"{reply.accepted / reply.drafted:.0%}" if reply.drafted else "n/a"
    return (
        f"{reply.generated_tokens} token{'s' * (reply.generated_tokens != 1)}, {speed} tokens/s, "
        f"drafted {reply.drafted}, accepted {reply.accepted} ({rate}), seed {reply.seed}"
        + ", text changed by --accept lenient"
        * reply.changed
    )
