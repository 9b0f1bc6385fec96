"""Answer many rows together, and give their results in order."""

from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

from draftline.batch.results import Result
from draftline.batch.rows import Row
from draftline.engine.engine import Engine, Handle
from draftline.errors import DraftlineError, WorkerError

_WINDOW = 256
"""Rows that are queued ahead of the first unfinished one. Among them, those that start alike go together."""
_POLL_SECONDS = 0.2
"""How often the rows behind the first are looked at, if they have further turns to start."""


class Task:
    """A row, and the result that it has from an earlier run. If it `is_due`, it gets a `new` one."""

    def __init__(self, row: Row, before: Result | None, *, is_due: bool) -> None:
        self.row, self.before, self.is_due = row, before, is_due
        self.new: Result | None = {"error": row.error} if is_due and row.error else None
        self.answer: Handle | None = None
        self._said: list[str] = []

    @property
    def is_done(self) -> bool:
        return bool(self.new) or not self.is_due

    def go_on(self, engine: Engine) -> None:
        """Take any answer that has ended, and start the next turn. It never waits."""
        row = self.row
        if self.is_done or (self.answer and not self.answer.done()):
            return
        try:
            if self.answer:
                reply = self.answer.result()
                self._said.append(reply.text)
                if len(self._said) > len(row.later_turns) or reply.finish_reason == "context":
                    self.new = reply.to_dict() | ({"turns": self._said} if row.later_turns else {})
                    return
            system = {} if row.system is None else {"system": row.system}
            self.answer = engine.submit(self._prompt(), **{**system, **row.options})
        except WorkerError:  # Every other row would fail too.
            raise
        except DraftlineError as error:
            self.new = {"error": f"Line {row.line}: {error}"}

    def _prompt(self) -> Any:
        messages = [{"role": "user", "content": self.row.prompt}]
        for said, asked in zip(self._said, self.row.later_turns, strict=False):
            messages += [{"role": "assistant", "content": said}, {"role": "user", "content": asked}]
        return messages if self._said else self.row.prompt


def in_order(engine: Engine, tasks: Iterable[Task]) -> Iterator[Task]:
    """Answers the tasks, and yields each when it is done, in the order in which they came."""
    queued: deque[Task] = deque()

    def first() -> Task:
        task = queued[0]
        while not task.is_done:
            assert task.answer
            going_on = [other for other in queued if other.row.later_turns]
            if not task.answer.done():
                task.answer.wait(_POLL_SECONDS if going_on else None)
            for one in (task, *going_on):
                one.go_on(engine)
        return queued.popleft()

    for task in tasks:
        task.go_on(engine)
        queued.append(task)
        # One that is ready is not held back while the window fills.
        while queued:
            queued[0].go_on(engine)
            if len(queued) <= _WINDOW and not queued[0].is_done:
                break
            yield first()
    while queued:
        yield first()
