"""The real command on a pseudo-terminal, with an emulator to say what a person would see."""

import fcntl
import os
import pty
import select
import signal
import struct
import subprocess
import termios
import time

import pyte

from tests.rigs.process import DRAFTLINE

_SECONDS = 45


class Window:
    def __init__(self, columns=100, rows=24, answer=lambda text: None):
        self.screen = pyte.HistoryScreen(columns, rows, history=10_000)
        self.screen.write_process_input = answer
        self.feed = pyte.ByteStream(self.screen).feed

    @property
    def cells(self):
        """Of every row, those that have scrolled away included."""
        rows = [*self.screen.history.top, *(self.screen.buffer[at] for at in range(self.screen.lines))]
        return [[row[column] for column in range(self.screen.columns)] for row in rows]

    @property
    def text(self):
        return "\n".join("".join(cell.data for cell in row).rstrip() for row in self.cells).rstrip()


class Terminal(Window):
    def __init__(self, *arguments, columns=100, rows=24):
        super().__init__(columns, rows, self.type)
        self._ours, theirs = pty.openpty()
        fcntl.ioctl(theirs, termios.TIOCSWINSZ, struct.pack("4H", rows, columns, 0, 0))

        def take_over():  # So that Ctrl-C is a signal, even in a test run that was started in the background.
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
            signal.signal(signal.SIGINT, signal.SIG_DFL)

        environment = {name: value for name, value in os.environ.items() if name not in ("COLUMNS", "LINES")}
        self._child = subprocess.Popen(
            [DRAFTLINE, *map(str, arguments)],
            **dict.fromkeys(("stdin", "stdout", "stderr"), theirs),
            env=environment | {"TERM": "xterm-256color"},
            start_new_session=True,
            preexec_fn=take_over,
        )
        os.close(theirs)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._child.kill()
        self._child.wait()
        os.close(self._ours)

    def hang_up(self):
        """As closing its window does. Returns the exit status."""
        os.close(self._ours)
        self._ours = os.open(os.devnull, os.O_RDONLY)
        return self._child.wait(_SECONDS)

    def type(self, keys):
        os.write(self._ours, keys.encode())

    def wait_until(self, condition):
        deadline = time.monotonic() + _SECONDS
        while not condition():
            assert self._read(deadline) or condition(), self.text[-3000:]

    def enter(self, keys=None):
        """Type at the prompt, and wait for the next one. Returns what was shown in between."""
        self.wait_until(lambda: self.text.endswith("\n>>>"))
        before = self.text
        if keys is not None:
            self.type(keys)
            self.wait_until(lambda: self.text.endswith("\n\n>>>") and self.text != before)
        return self.text[len(before) : -len(">>>")].strip()

    def exit_status(self):
        deadline = time.monotonic() + _SECONDS
        while self._read(deadline):
            pass
        return self._child.wait(1)

    def _read(self, deadline):
        ready = select.select([self._ours], [], [], max(deadline - time.monotonic(), 0))[0]
        try:
            data = os.read(self._ours, 65536) if ready else b""
        except OSError:  # How Linux reports that the other end has closed.
            return False
        self.feed(data)
        return bool(data)
