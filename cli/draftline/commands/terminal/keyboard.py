"""Reads a chat's messages from a terminal: editing, history, several lines, pasting and completion."""

import os
import sys
import termios
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.application import get_app
from prompt_toolkit.completion import CompleteEvent, Completer, Completion, PathCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.filters import Condition
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.keys import Keys
from prompt_toolkit.output import create_output

Suggest = Callable[[list[str]], Iterable[tuple[str, str]]]
"""Takes the finished words of a slash command. Gives the words that may follow, each with its help."""

_QUOTES = '"""'


class Keyboard:
    def __init__(self, suggest: Suggest, history: Path | None) -> None:
        self._pasted = ""
        keys = KeyBindings()
        keys.add("enter")(self._enter)
        keys.add("escape", "enter")(lambda event: event.current_buffer.insert_text("\n"))
        keys.add(Keys.BracketedPaste)(self._paste)
        self._output = create_output(always_prefer_tty=True)
        self._session: PromptSession[str] = PromptSession(
            [("bold", ">>> ")],
            multiline=True,
            prompt_continuation="... ",
            history=_history(history),
            completer=_Commands(suggest),
            key_bindings=keys,
            # Complete only slash commands, so that a message keeps no room below it for the menu.
            complete_while_typing=Condition(lambda: get_app().current_buffer.text.startswith("/")),
            output=self._output,
        )

    def read(self) -> tuple[str, bool]:
        """Returns the input, and whether it is surely a message rather than a slash command.

        Text in triple quotes is, and so is a paste of several lines. Ctrl-D raises EOFError.
        """
        self._pasted = ""
        text = self._session.prompt()
        if text.startswith(_QUOTES) and text[3:].rstrip().endswith(_QUOTES) and text.count(_QUOTES) == 2:
            return text.rstrip()[3:-3].strip("\n"), True
        return text, "\n" in self._pasted.strip() and text.startswith(self._pasted[:20])

    @contextmanager
    def typing_ahead(self) -> Iterator[None]:
        """Keep what is typed or pasted meanwhile for the next prompt, intact and without echoing it."""
        usual = termios.tcgetattr(sys.stdin)
        quiet = termios.tcgetattr(sys.stdin)
        quiet[0] &= ~termios.ICRNL
        quiet[3] &= ~(termios.ECHO | termios.ICANON)
        try:
            termios.tcsetattr(sys.stdin, termios.TCSANOW, quiet)
            self._output.enable_bracketed_paste()
            self._output.flush()
            yield
        finally:
            self._output.disable_bracketed_paste()
            self._output.flush()
            with suppress(termios.error):  # The terminal has gone.
                termios.tcsetattr(sys.stdin, termios.TCSANOW, usual)

    def _enter(self, event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if buffer.text.removeprefix("/system ").startswith(_QUOTES) and buffer.text.count(_QUOTES) == 1:
            buffer.insert_text("\n")
        elif buffer.text.strip() or buffer is not self._session.default_buffer:
            buffer.validate_and_handle()

    def _paste(self, event: KeyPressEvent) -> None:
        text = event.data.replace("\r\n", "\n").replace("\r", "\n")
        if event.current_buffer.cursor_position == 0:
            self._pasted = text
        event.current_buffer.insert_text(text)


class _Commands(Completer):
    def __init__(self, suggest: Suggest) -> None:
        self._suggest = suggest

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterable[Completion]:
        text = document.text_before_cursor
        if not text.startswith("/") or "\n" in text:
            return
        *words, last = text.split(" ")
        for word, about in self._suggest(words):
            if word.startswith(last):
                yield Completion(word, -len(last), display_meta=about)
        if words[:1] in (["/file"], ["/load"], ["/save"]) and complete_event.completion_requested:
            yield from PathCompleter(expanduser=True).get_completions(
                Document(text.partition(" ")[2]), complete_event
            )


class _PrivateHistory(FileHistory):
    def store_string(self, string: str) -> None:
        with suppress(OSError, UnicodeError):
            super().store_string(string)


def _history(path: Path | None) -> History:
    if path:
        with suppress(OSError):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            os.close(os.open(path, os.O_RDWR | os.O_CREAT, 0o600))
            return _PrivateHistory(path)
    return InMemoryHistory()
