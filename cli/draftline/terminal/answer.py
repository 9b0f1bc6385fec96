"""The answer on standard output, and its one-line summary."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain, islice
from typing import TYPE_CHECKING

from rich.console import Console

from draftline.reply import Reply
from draftline.settings.schema import Settings
from draftline.terminal import drafts
from draftline.terminal.escape import inert
from draftline.terminal.reporter import TerminalReporter
from draftline.text.streaming import Piece

if TYPE_CHECKING:
    from draftline.stream import Stream

_NOTICEABLE_SECONDS = 2.0


def deliver(
    stream: "Stream",
    settings: Settings,
    reporter: TerminalReporter,
    *,
    keep: Callable[[str], None] | None = None,
    markdown: bool = False,
) -> Reply:
    """Show a stream. However that ends, `keep` gets as much of the answer as was shown, if any was."""
    said: list[str] = []

    def recorded() -> Iterator[Piece]:
        for piece in stream.pieces():
            said.append("" if piece.thinking else piece.text)
            yield piece

    finished = False
    try:
        with closing(stream):
            _show(recorded(), stream, settings, reporter, markdown=markdown)
        finished = True
    finally:
        if keep and (finished or any(said)):
            keep("".join(said))
    return stream.reply


def _show(
    pieces: Iterator[Piece],
    stream: "Stream",
    settings: Settings,
    reporter: TerminalReporter,
    *,
    markdown: bool,
) -> None:
    """Only a terminal sees thinking and marked drafts. For a pipe, a marked copy goes to standard error."""
    console, copy = Console(), []

    def texts() -> Iterator[str]:
        for piece in pieces:
            copy.append(piece)
            if not piece.thinking:
                yield piece.text

    in_place = sys.stdout.isatty() and not settings.json
    if in_place and settings.show_drafts:
        drafts.write_marked(pieces, console)
    elif in_place and markdown and not console.is_dumb_terminal:
        from draftline.terminal.live import write_markdown  # Slow to import.

        # It takes over the screen only once the prompt's progress has gone from there.
        write_markdown(chain([*islice(pieces, 1)], pieces), console)
    elif in_place:
        drafts.write_marked((piece._replace(source=None) for piece in pieces), console)
    elif settings.json:
        list(texts())
        print(json.dumps(stream.reply.to_dict()), flush=True)
    else:
        write_answer(texts())
    for call in () if settings.json else stream.reply.tool_calls:
        print(json.dumps(call), flush=True)
    if settings.show_drafts:
        drafts.write_marked(copy, reporter.console)
        coloured = drafts.has_colour(console if in_place else reporter.console)
        reporter.console.print(drafts.legend(stream.reply, coloured=coloured), soft_wrap=True)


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


def shortfall(reply: Reply) -> str | None:
    """A note for an answer that did not get to its end for a reason that is easy to miss."""
    if reply.finish_reason == "context":
        return "The context is full, so the answer ends here: raise --ctx-size for more."
    if reply.finish_reason == "length" and reply.thinking and not reply.text:
        return "The model was still thinking at the last token: raise --max-tokens, or use --no-think."
    return None


def summary(reply: Reply) -> str:
    speed = f"{reply.tokens_per_second:.1f}" if reply.decode_seconds else "n/a"
    rate = f"{reply.accepted / reply.drafted:.0%}" if reply.drafted else "n/a"
    return (
        f"{reply.generated_tokens} token{'s' * (reply.generated_tokens != 1)}, {speed} tokens/s, "
        f"drafted {reply.drafted}, accepted {reply.accepted} ({rate}), seed {reply.seed}"
        + f", prompt read in {reply.prompt_seconds:.1f} s" * (reply.prompt_seconds >= _NOTICEABLE_SECONDS)
        + ", text changed by --accept lenient" * reply.changed
    )


def details(replies: Sequence[Reply], context_size: int) -> str:
    """Of the last reply, and of all."""
    last = replies[-1]
    tokens = sum(reply.generated_tokens for reply in replies)
    seconds = sum(reply.decode_seconds for reply in replies)
    speed = f"{(tokens - len(replies)) / seconds:.1f}" if seconds else "n/a"
    return "\n".join(
        [
            f"Last reply: {summary(last)}",
            f"Its prompt: {last.prompt_tokens:,} tokens, {last.cached_tokens:,} of them cached, "
            f"read in {last.prompt_seconds:.2f} s",
            drafts.legend(last, coloured=True).plain,
            f"Context: {last.prompt_tokens + last.generated_tokens:,} of {context_size:,} tokens",
            f"All {len(replies)} so far: {tokens:,} tokens, {speed} tokens/s",
        ]
    )
