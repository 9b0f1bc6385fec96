"""Runs a Typer app so that every way it can end is an exit status and at most one sentence."""

import io
import logging
import os
import sys
import traceback
from collections.abc import Sequence

import typer

from draftline.errors import DraftlineError, InputError, brief

_INTERRUPTED = 130


class _Notes(logging.Handler):
    """Shows the notes of code that has no reporter of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        from draftline.commands.terminal.reporter import TerminalReporter

        TerminalReporter().note(record.getMessage())


def exit_status(app: typer.Typer, name: str, arguments: Sequence[str]) -> int:
    verbose = not {"-v", "--verbose"}.isdisjoint(arguments)
    if not verbose:  # Our own errors say what the logs of these libraries do, more clearly.
        os.environ.setdefault("HF_HUB_VERBOSITY", "error")
        logging.getLogger("gguf").setLevel(logging.ERROR)
    if [*arguments] in ([], ["profiles"], ["models"]):  # A group of commands that is named alone lists them.
        arguments = [*arguments, "--help"]
    logging.getLogger("draftline").handlers = [_Notes()]
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    if sys.stderr is None:  # It was closed, which only means that nobody wants the notes.
        sys.stderr = io.StringIO()
    try:
        if sys.stdout is None:
            sys.stdout = io.StringIO()
            raise InputError("Standard output is closed, so the result would be lost: redirect it to a file.")
        status = typer.main.get_command(app).main(arguments, name, standalone_mode=False)
    except (KeyboardInterrupt, typer.Abort):
        return _INTERRUPTED
    except Exception as error:
        from draftline.commands.terminal.reporter import TerminalReporter

        if verbose:
            traceback.print_exception(error)
        message, status = _explain(error, name)
        TerminalReporter().error(message)
        _drop_unwritable_output()
    return status if isinstance(status, int) else 0


def _explain(error: Exception, name: str) -> tuple[str, int]:
    if isinstance(error, DraftlineError):
        return str(error), error.exit_status
    if isinstance(error, typer.TyperException):
        command = getattr(getattr(error, "ctx", None), "command_path", name)
        return f"{error.format_message().rstrip('.')}: see `{command} --help`.", error.exit_code
    if isinstance(error, MemoryError):
        return "Memory ran out: close other programs, or lower --ctx-size.", 1
    if isinstance(error, OSError):
        return f"Reading or writing {error.filename or 'output'} failed ({brief(error)}): check the disk.", 1
    return f"draftline has a bug ({type(error).__name__}: {brief(error)}): report what -v prints.", 1


def _drop_unwritable_output() -> None:
    """Discards output that cannot be written, which Python would retry and complain of as it exits."""
    try:
        sys.stdout.flush()
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
