"""An engine's notes to its user. Each is said once, and never on the thread that runs the models."""

from collections import deque
from contextlib import suppress

from draftline.reporting import Reporter


class Notes:
    def __init__(self, reporter: Reporter) -> None:
        self.reporter = reporter
        self._said: set[str] = set()
        self.deferred: deque[str] = deque()
        """Notes from the engine loop. Whoever next takes a reply passes them on."""

    def once(self, text: str) -> None:
        if text not in self._said:
            self._said.add(text)
            self.reporter.note(text)

    def flush(self) -> None:
        with suppress(IndexError):  # Another thread took the last one.
            while self.deferred:
                self.once(self.deferred.popleft())
