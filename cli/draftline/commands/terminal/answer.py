"""Prints an answer on standard output as it is written, and then its summary on standard error."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from itertools import chain, islice
from typing import TYPE_CHECKING, Literal

from rich.console import Console

from draftline.commands.terminal import drafts
from draftline.commands.terminal.escape import inert
from draftline.commands.terminal.reporter import TerminalReporter
from draftline.engine.reply import Piece, Reply
from draftline.settings.schema import Settings
from draftline.text.code_blocks import first_code_block, has_whole_code_block
from draftline.text.tools.definitions import demands_a_call

if TYPE_CHECKING:
    from draftline.engine.stream import Stream
    from draftline.warm.stream import WarmStream

View = Literal["text", "markdown", "code"]
"""How the answer is shown: as it is, as rendered Markdown on a terminal, or only its first code block."""

_NOTICEABLE_SECONDS = 2.0


def deliver(
    stream: "Stream | WarmStream",
    settings: Settings,
    reporter: TerminalReporter,
    *,
    keep: Callable[[str], None] | None = None,
    view: View = "text",
) -> Reply:
    """Shows a stream and its summary. `keep` gets the answer so far, even after an error or Ctrl-C."""
    seen: list[Piece] = []

    def recorded() -> Iterator[Piece]:
        for piece in stream.pieces():
            seen.append(piece)
            yield piece

    finished, in_place = False, sys.stdout.isatty() and not settings.json and view != "code"
    try:
        with closing(stream):
            if in_place:
                _show_in_place(recorded(), settings, view)
            else:
                _write_out(recorded(), stream, settings, reporter, view)
        finished = True
    finally:
        if keep and ((said := "".join(piece.text for piece in seen if not piece.thinking)) or finished):
            keep(said)
    reply = stream.reply
    if not settings.json:
        for call in reply.tool_calls:
            print(json.dumps(call), flush=True)
    if settings.show_drafts:  # Where the answer went to a pipe, a marked copy goes to standard error.
        drafts.write_marked(() if in_place else seen, reporter.console)
        coloured = drafts.has_colour(Console() if in_place else reporter.console)
        reporter.console.print(drafts.legend(reply, coloured=coloured), soft_wrap=True)
    if note := shortfall(reply, settings, view):
        reporter.note(note)
    if settings.stats:
        reporter.aside(summary(reply))
    return reply


def _show_in_place(pieces: Iterator[Piece], settings: Settings, view: View) -> None:
    """Shows the answer on a terminal. Unlike a pipe, it also gets the thinking and the marked drafts."""
    console = Console()
    if settings.show_drafts:
        drafts.write_marked(pieces, console)
    elif view == "markdown" and not (console.is_dumb_terminal or settings.constrained):
        from draftline.commands.terminal.live import write_markdown  # Slow to import.

        # Wait for the first piece, so that the prompt's progress bar is gone before drawing starts.
        write_markdown(chain([*islice(pieces, 1)], pieces), console)
    else:
        drafts.write_marked((piece._replace(source=None) for piece in pieces), console)


def _write_out(
    pieces: Iterator[Piece],
    stream: "Stream | WarmStream",
    settings: Settings,
    reporter: TerminalReporter,
    view: View,
) -> None:
    texts = (piece.text for piece in pieces if not piece.thinking)
    if view != "code" and not settings.json:
        return write_answer(texts)
    text = "".join(texts)
    code = first_code_block(text) if view == "code" else None
    if settings.json:
        return print(
            json.dumps(stream.reply.to_dict() | ({"code": code} if view == "code" else {})), flush=True
        )
    if code is None:
        reporter.note("The answer has no code block, so all of it is printed.")
    return write_answer(filter(None, [text if code is None else code]))


def write_answer(pieces: Iterable[str]) -> None:
    """Writes each piece as it comes, and ends the last line. A pipe gets the model's text untouched."""
    on_terminal = sys.stdout.isatty()
    last = "\n"
    try:
        for last in pieces:
            sys.stdout.write(inert(last.replace("\r", "")) if on_terminal else last)
            sys.stdout.flush()
    finally:
        if not last.endswith("\n"):
            print(flush=True)


def shortfall(reply: Reply, settings: Settings, view: View) -> str | None:
    """Returns a note if the answer was cut short for a reason that is easy to miss."""
    if reply.finish_reason == "context":
        fix = "shorten the prompt" if settings.ctx_size == 0 else "raise --ctx-size"
        return f"The context is full, so the answer ends here: {fix} for more."
    if reply.finish_reason == "length" and reply.thinking and not reply.text:
        return "The model was still thinking at the last token: raise --max-tokens, or use --no-think."
    if is_unusable(reply, settings) and reply.finish_reason == "length":
        return "The answer was cut short, so it does not fit its schema or grammar: raise --max-tokens."
    if view == "code" and is_unusable(reply, settings, view):
        return "The answer was cut short before the end of its code: raise --max-tokens."
    return None


def is_unusable(reply: Reply, settings: Settings, view: View = "text") -> bool:
    """Whether a limit has cut off something that a program is going to read."""
    must_call = demands_a_call(settings.tool_choice)
    is_structured = settings.json_schema or settings.grammar or reply.tool_calls or must_call
    is_open_code = view == "code" and not has_whole_code_block(reply.text)
    return reply.finish_reason != "stop" and bool(is_structured or is_open_code)


def summary(reply: Reply) -> str:
    speed = f"{reply.tokens_per_second:.1f}" if reply.decode_seconds else "n/a"
    rate = f"{reply.accepted / reply.drafted:.0%}" if reply.drafted else "n/a"
    line = (
        f"{reply.generated_tokens} {'token' if reply.generated_tokens == 1 else 'tokens'}, {speed} tokens/s, "
        f"drafted {reply.drafted}, accepted {reply.accepted} ({rate}), seed {reply.seed}"
    )
    if reply.prompt_seconds >= _NOTICEABLE_SECONDS:
        line += f", prompt read in {reply.prompt_seconds:.1f} s"
    if reply.changed:
        line += ", text changed by --accept lenient"
    if reply.draft_status == "failed":  # A note has said why.
        line += ", draft model dropped"
    if reply.draft_status == "paused" and reply.rounds:
        line += f", draft model {'mostly ' if 'model' in reply.drafters else ''}unused: {reply.draft_reason}"
    return line


def details(replies: Sequence[Reply], context_size: int) -> str:
    """Returns statistics of the last reply, and totals over all replies."""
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
