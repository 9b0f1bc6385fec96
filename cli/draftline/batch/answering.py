"""Answers many rows together, and hands over each result as soon as it is finished."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue
from typing import Any

from draftline.batch.results import Result
from draftline.batch.rows import Row
from draftline.engine.engine import Engine, Handle
from draftline.errors import DraftlineError, WorkerError

_WINDOW = 256
"""How many rows are queued at once. Among them, those that start alike go together."""


@dataclass(eq=False)
class _Task:
    number: int
    row: Row
    said: list[str] = field(default_factory=list)
    """The answers to its turns so far."""

    @property
    def prompt(self) -> Any:
        messages = [{"role": "user", "content": self.row.prompt}]
        for said, asked in zip(self.said, self.row.later_turns, strict=False):
            messages += [{"role": "assistant", "content": said}, {"role": "user", "content": asked}]
        return messages if self.said else self.row.prompt


class Answerer:
    """Calls `keep` with a row's number, the row, and its reply or error."""

    def __init__(self, engine: Engine, keep: Callable[[int, Row, Result], None]) -> None:
        self._engine, self._keep = engine, keep
        self._running: dict[_Task, Handle] = {}
        self._ended: SimpleQueue[_Task] = SimpleQueue()

    def answer(self, rows: Iterable[tuple[int, Row]]) -> None:
        try:
            for number, row in rows:
                self._start(_Task(number, row))
                while len(self._running) >= _WINDOW or not self._ended.empty():
                    self._take(self._ended.get())
            while self._running:
                self._take(self._ended.get())
        finally:  # After Ctrl-C or a failure, whatever has finished is still kept.
            for task, handle in [*self._running.items()]:
                handle.cancel()
                is_last_turn = len(task.said) >= len(task.row.later_turns)
                if is_last_turn and handle.done() and not isinstance(handle.output.outcome, Exception | None):
                    self._take(task)

    def _start(self, task: _Task) -> None:
        row = task.row
        if row.error:
            self._keep(task.number, row, {"error": row.error})
            return
        system = {} if row.system is None else {"system": row.system}
        try:
            handle = self._running[task] = self._engine.submit(task.prompt, **{**system, **row.options})
        except DraftlineError as error:
            self._fail(task, error)
        else:
            handle.watch(partial(self._ended.put, task))

    def _take(self, task: _Task) -> None:
        if not ((handle := self._running.get(task)) and handle.done()):
            return
        try:
            reply = handle.result()
        except DraftlineError as error:
            self._fail(task, error)
            return
        said, turns = [*task.said, reply.text], task.row.later_turns
        if len(said) > len(turns) or reply.finish_reason == "context":
            self._keep(task.number, task.row, reply.to_dict() | ({"turns": said} if turns else {}))
            del self._running[task]
        else:
            del self._running[task]
            self._start(_Task(task.number, task.row, said))

    def _fail(self, task: _Task, error: DraftlineError) -> None:
        if isinstance(error, WorkerError):  # Every other row would fail too.
            raise error
        self._running.pop(task, None)
        self._keep(task.number, task.row, {"error": f"Line {task.row.line}: {error}"})
