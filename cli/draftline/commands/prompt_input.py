"""Puts `run`'s prompt together: piped input, then the files, then the text, with blank lines between."""

import select
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from draftline.errors import InputError, brief
from draftline.reporting import Reporter
from draftline.settings.schema import Settings
from draftline.text.code_blocks import labelled
from draftline.text.files import MAX_PROMPT_BYTES, read_stream, read_text

_PATIENCE_SECONDS = 1.0


def gather(text: str | None, files: Sequence[Path], settings: Settings, reporter: Reporter) -> str:
    """Collects the prompt from its sources. `files` take the place of the profile's."""
    from_files = read_files(files or filter(None, [settings.file]), settings)
    parts = [_trimmed(_piped(settings.encoding, reporter), settings.raw), *from_files, text or ""]
    return "\n\n".join(part for part in parts if part.strip())


def read_files(files: Iterable[Path], settings: Settings) -> list[str]:
    """Reads the files, and labels each if there are several, so that a question can name one.

    Standard input (`-`) is left to the caller.
    """
    texts, raw = [], settings.raw
    for file in (paths := [file for file in files if str(file) != "-"]):
        text = _trimmed(read_text(file, "prompt file", MAX_PROMPT_BYTES, settings.encoding), raw)
        if not text.strip() and len(paths) == 1:
            raise InputError(f"The prompt file {file} is empty: write the prompt in it.")
        texts.append(labelled(str(file), text) if len(paths) > 1 and not raw else text)
    return texts


def _trimmed(text: str, raw: bool) -> str:
    """Drops the last line break, which an editor or `echo` adds. A raw prompt keeps those before it."""
    return text.removesuffix("\n") if raw else text.strip("\n")


def note_unused(settings: Settings, reporter: Reporter) -> None:
    """Notes that a profile's prompt is unused, in a command that gets its prompts elsewhere."""
    if settings.prompt or settings.file:
        reporter.note(
            "The profile's prompt and file are only for run: use prompt-template to wrap each prompt."
        )


def _piped(encoding: str | None, reporter: Reporter) -> str:
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    with suppress(OSError, ValueError):  # Not every kind of stream can be waited on.
        if not select.select([sys.stdin], [], [], _PATIENCE_SECONDS)[0]:
            reporter.note("Waiting for standard input to end. If there is none to come, add </dev/null.")
    try:
        return read_stream(sys.stdin.buffer, "Standard input", MAX_PROMPT_BYTES, encoding)
    except OSError as error:
        raise InputError(f"Standard input cannot be read ({brief(error)}): add </dev/null.") from None
