"""Shows notes, errors and progress on standard error."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.text import Text

from draftline.commands.terminal.escape import inert
from draftline.errors import InputError
from draftline.reporting import Advance, Reporter
from draftline.text.sizes import duration

# When standard error is not a terminal, a task gets its one line only after it has taken this long.
_QUIET_SECONDS = 1.0
_ENOUGH_DONE = 32  # A batch's first rows end together, so fewer than this say little about its pace.


class TerminalReporter(Reporter):
    def __init__(self) -> None:
        self.console = Console(stderr=True, force_terminal=None if sys.stderr.isatty() else False)
        self._showing = threading.Lock()

    def note(self, text: str) -> None:
        self._say(Text.assemble(("Note: ", "yellow"), inert(text)))

    def error(self, text: str) -> None:
        self._say(Text.assemble(("Error: ", "bold red"), inert(text)))

    def say(self, text: str) -> None:
        self._say(Text(inert(text)))

    def aside(self, text: str) -> None:
        self._say(Text(inert(text), style="dim"))

    def confirms(self, question: str) -> bool:
        """Asks before deleting something."""
        print(f"{inert(question)} [y/N] ", end="", file=sys.stderr, flush=True)
        answer = sys.stdin.buffer.readline(100) if sys.stdin else b""
        if not (sys.stdin and sys.stdin.isatty() and answer):
            self.say("")
        if not answer:
            raise InputError("There was no answer, so nothing is deleted: add --yes.")
        if not (is_sure := answer.strip().lower() in (b"y", b"yes")):
            self.aside("Nothing is deleted.")
        return is_sure

    @contextmanager
    def progress(self, label: str, *, in_bytes: bool = False) -> Iterator[Advance]:
        """Shows a task's progress. A task inside another, such as a prompt in a benchmark, is not shown."""
        if not self._showing.acquire(blocking=False):
            yield lambda done, total: None
            return
        try:
            yield from self._progress(label, in_bytes)
        finally:
            self._showing.release()

    def _progress(self, label: str, in_bytes: bool) -> Iterator[Advance]:
        if not self.console.is_terminal:
            yield self._logged(label)
            return
        from rich import progress  # Slow to import.
        from rich.table import Column

        amounts = [progress.DownloadColumn(), progress.TransferSpeedColumn()] if in_bytes else []
        columns = [
            progress.TextColumn(
                "{task.description}", markup=False, table_column=Column(no_wrap=True, ratio=3)
            ),
            progress.BarColumn(bar_width=None, table_column=Column(ratio=1)),
            *(amounts or [progress.TaskProgressColumn()]),
            progress.TimeRemainingColumn(compact=True),
        ]
        with progress.Progress(
            *columns,
            console=self.console,
            transient=True,
            expand=True,
            redirect_stdout=False,
            speed_estimate_period=3600,
        ) as bar:
            task = bar.add_task(inert(label), total=None)
            yield lambda done, total: bar.update(task, completed=done, total=total)

    def _logged(self, label: str) -> Advance:
        began: float | None = time.monotonic()

        def advance(done: float, total: float | None) -> None:
            nonlocal began
            can_tell_time_left = not total or done >= min(total / 20, _ENOUGH_DONE)
            if (
                began is not None
                and can_tell_time_left
                and (spent := time.monotonic() - began) > _QUIET_SECONDS
            ):
                began, left = None, spent * (total - done) / done if total else 0
                self.aside(f"{label} (about {duration(left)} left)" if left >= 1 else label)

        return advance

    def _say(self, text: Text) -> None:
        self.console.print(text, soft_wrap=True)
