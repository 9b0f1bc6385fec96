"""Reads a chat's messages and commands until the input ends, from a keyboard or a pipe."""

import io
import sys

from draftline.commands.chat import slash
from draftline.commands.chat.session import Session
from draftline.errors import DraftlineError, WorkerError
from draftline.storage import folders
from draftline.text.files import MAX_PROMPT_BYTES, read_lines, read_stream


def from_keyboard(session: Session) -> None:
    """Runs a chat at a terminal. Neither Ctrl-C nor an error ends it, except for the loss of a worker."""
    from draftline.commands.terminal.keyboard import Keyboard

    keyboard = Keyboard(slash.completions, folders.data("history") if session.autosave else None)
    while True:
        try:
            try:
                line, pasted = keyboard.read()
            except KeyboardInterrupt:
                session.reporter.aside("To leave, press Ctrl-D or type /exit.\n")
                continue
            with keyboard.typing_ahead():
                slash.take(session, line, literal=pasted)
        except KeyboardInterrupt:
            session.reporter.aside("Stopped.")
        except WorkerError:
            raise
        except DraftlineError as error:
            session.reporter.error(str(error))
        except EOFError:
            return
        session.reporter.say("")


def from_pipe(session: Session) -> None:
    """Runs a chat from piped lines. An error ends it, since later lines may rely on the one that failed."""
    source, encoding = sys.stdin.buffer if sys.stdin else io.BytesIO(), session.settings.encoding
    if encoding:  # Whether it is needed shows only in the whole of the input.
        source = io.BytesIO(read_stream(source, "Standard input", MAX_PROMPT_BYTES, encoding).encode())
    try:
        for line in read_lines(source, "Standard input"):
            slash.take(session, line.removesuffix("\n"))
    except EOFError:
        return
