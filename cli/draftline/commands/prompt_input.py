"""Put `run`'s prompt together: piped input, then the file, then the text, with blank lines between."""

import select
import sys
from contextlib import suppress

from draftline.errors import InputError, brief
from draftline.reporting import Reporter
from draftline.settings.schema import Settings
from draftline.text.files import MAX_PROMPT_BYTES, read_stream, read_text

_PATIENCE_SECONDS = 1.0


def gather(text: str | None, settings: Settings, reporter: Reporter) -> str:
    from_file = read_text(settings.file, "prompt file", MAX_PROMPT_BYTES) if settings.file else ""
    if settings.file and not from_file.strip():
        raise InputError(f"The prompt file {settings.file} is empty: write the prompt in it.")
    # An editor or `echo` ends the last line without meaning to. A raw prompt may mean the ones before it.
    read = [_piped(reporter), from_file]
    parts = [part.removesuffix("\n") if settings.raw else part.strip("\n") for part in read]
    return "\n\n".join(part for part in [*parts, text or ""] if part.strip())


def note_unused(settings: Settings, reporter: Reporter) -> None:
    """For the commands that get their prompts elsewhere."""
    if settings.prompt or settings.file:
        reporter.note(
            "The profile's prompt and file are only for run: use prompt-template to wrap each prompt."
        )


def _piped(reporter: Reporter) -> str:
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    with suppress(OSError, ValueError):  # Not every kind of stream can be waited on.
        if not select.select([sys.stdin], [], [], _PATIENCE_SECONDS)[0]:
            reporter.note("Waiting for standard input to end. If there is none to come, add </dev/null.")
    try:
        return read_stream(sys.stdin.buffer, "Standard input", MAX_PROMPT_BYTES)
    except OSError as error:
        raise InputError(f"Standard input cannot be read ({brief(error)}): add </dev/null.") from None
