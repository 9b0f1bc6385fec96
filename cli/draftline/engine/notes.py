"""Passes notes on to a user, each of them once."""

from collections.abc import Sequence
from contextlib import AbstractContextManager

from draftline.reporting import Advance, Reporter


class Notes(Reporter):
    """`of_pair` is a loaded pair's growing list of notes. The engine loop adds to it, and tells nobody."""

    def __init__(self, reporter: Reporter, of_pair: Sequence[str] = ()) -> None:
        self._reporter, self.of_pair = reporter, of_pair
        self._said: dict[str, object] = {}

    def note(self, text: str) -> None:
        if self._said.setdefault(text, mine := object()) is mine:
            self._reporter.note(text)

    def progress(self, label: str, *, in_bytes: bool = False) -> AbstractContextManager[Advance]:
        return self._reporter.progress(label, in_bytes=in_bytes)

    def flush(self) -> None:
        for text in [*self.of_pair]:
            self.note(text)
