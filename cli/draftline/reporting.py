"""How the parts tell a person what is happening, without knowing about terminals."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

Advance = Callable[[float, float | None], None]
"""Takes the amount done so far and the total, if it is known."""


class Reporter:
    """Receives notes and progress. This one logs notes and drops progress; subclass it to show them."""

    def note(self, text: str) -> None:
        """Reports something that the user should know, though the work goes on."""
        logging.getLogger("draftline").warning(text)

    def progress(self, label: str, *, in_bytes: bool = False) -> AbstractContextManager[Advance]:
        """Reports a long task while the `with` block runs. Yields a function that takes its progress."""
        return nullcontext(lambda done, total: None)
