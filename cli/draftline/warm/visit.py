"""Serves one command's connection to the background process.

The command sends a call, and gets notes, progress and pieces of text until `return` or `raise` ends that
call. It may send `cancel` meanwhile, and then skips what it gets up to the mark that it named.
"""

import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from draftline.engine.notes import Notes
from draftline.engine.reply import Reply
from draftline.errors import DraftlineError, brief
from draftline.reporting import Advance, Reporter
from draftline.settings.schema import Settings
from draftline.storage.sockets import Channel, LostError
from draftline.text.messages import Prompt

if TYPE_CHECKING:
    from draftline.engine.engine import Engine, Stream
    from draftline.engine.pool import ModelPool

_BEAT_SECONDS = 0.1
_STUCK_BEATS, _STUCK_CPU_SECONDS = 200, 0.2
"""If an answer gains nothing for this many beats, and the process hardly runs meanwhile, it is stuck."""

_this_thread = threading.local()


class _LoggedNotes(logging.Handler):
    """Passes on the notes of code that has no reporter of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if visit := getattr(_this_thread, "visit", None):
            visit.note(record.getMessage())


class Visit(Reporter):
    def __init__(
        self, connection: socket.socket, pool: "Callable[[], ModelPool]", end_process: Callable[[], None]
    ) -> None:
        self._channel, self._pool, self._end_process = Channel(connection), pool, end_process
        self._sending, self._over = threading.Lock(), threading.Event()
        self._is_busy = False
        self._engine: Engine | None = None
        self._stream: Stream | None = None
        self._owner, self._pieces = "", 0

    def run(self) -> None:
        _this_thread.visit, logging.getLogger("draftline").handlers = self, [_LoggedNotes()]
        threading.Thread(target=self._beat, daemon=True).start()
        try:
            with suppress(LostError):
                self._send("alive")
                while True:
                    name, *arguments = self._channel.receive()
                    if name == "cancel":
                        with self._sending:
                            self._channel.send_mark(*arguments)
                    else:
                        self._answer(name, *arguments)
        finally:
            self._over.set()
            if self._engine:
                self._engine.close()
            with self._sending:
                self._channel.close()

    def note(self, text: str) -> None:
        self._send("note", text)

    @contextmanager
    def progress(self, label: str, *, in_bytes: bool = False) -> Iterator[Advance]:
        self._send("begin", label, in_bytes)
        try:
            yield lambda done, total: self._send("advance", done, total)
        finally:
            self._send("end")

    def _answer(self, name: str, *arguments: Any) -> None:
        self._is_busy = True
        try:
            self._send("return", getattr(self, f"_on_{name}")(*arguments))
        except DraftlineError as error:
            self._send("raise", error)
        except Exception as error:  # The command does the work itself, and reports this if it happens again.
            self._send("fail", f"it failed ({brief(error)})")
        self._is_busy = False

    def _send(self, *message: object) -> None:
        with suppress(LostError), self._sending:
            self._channel.send(*message)

    def _beat(self) -> None:
        beats, pieces, used = 0, 0, time.process_time()
        while not self._over.wait(_BEAT_SECONDS):
            if (stream := self._stream) and self._channel.has_news:
                stream.close()
            if self._is_busy:
                self._send("alive")
            if not self._stream or pieces != self._pieces or time.process_time() - used > _STUCK_CPU_SECONDS:
                beats, pieces, used = 0, self._pieces, time.process_time()
            elif (beats := beats + 1) > _STUCK_BEATS:
                self._end_process()

    # The calls of `run` and `chat`.

    def _on_open(self, settings: Settings, keep_alive: float) -> tuple[str | None, bool, int, bool]:
        pool, notes = self._pool(), Notes(self)
        from draftline.engine.input_processor import check_options
        from draftline.engine.pool import Wanted
        from draftline.engine.prompt_cache import UnsavedOwner
        from draftline.placement.pair import pair_to_load, with_draft_on_disk

        check_options(settings := with_draft_on_disk(settings, notes))
        if not settings.prompt_cache:  # It shares the weights, but nothing that it or another has read.
            settings, self._owner = replace(settings, prompt_cache=True), UnsavedOwner(secrets.token_hex())
        wanted = Wanted(settings, pair_to_load(settings, notes, may_fetch=False))
        self._engine = engine = pool.engine(wanted, notes, keep_alive)
        return settings.draft, settings.is_draft_open, engine.context_size, engine.has_chat_template

    def _on_engine(self, method: str, arguments: tuple[object, ...], options: dict[str, object]) -> object:
        return getattr(self._engine, method)(*arguments, **options)

    def _on_stream(self, prompt: Prompt, options: dict[str, object]) -> Reply:
        assert self._engine
        # Other commands' text must not change a text, nor the counts of a strategy that is repeatable.
        shares = bool(self._owner) or (options["accept"], options["strategy"]) == ("exact", "auto")
        try:
            with closing(
                self._engine.stream(prompt, owner=self._owner, share_drafts=shares, **options)
            ) as own:
                self._stream = own
                self._send("return", None)
                for piece in own.pieces():
                    self._pieces += 1
                    self._send("piece", piece)
                return own.reply
        finally:
            self._stream = None

    # The calls of other commands, which may be of another version.

    def _on_ps(self) -> list[dict[str, object]]:
        rows: list[dict[str, object]] = []
        for entry in self._pool().entries:
            wanted, draft = entry.wanted, entry.wanted.pair.draft if entry.pair.planner.sources else None
            is_chosen = (wanted.settings.draft or "").strip().lower() == "auto"
            row: dict[str, object] = {
                "model": wanted.settings.model,
                "draft": draft and (str(draft.path) if is_chosen else wanted.settings.draft),
                "pid": os.getpid(),
                "memory_bytes": entry.pair.host_bytes + entry.pair.device_bytes,
                "seconds_left": None if entry.users else round(entry.seconds_left),
            }
            rows.append(row)
        return rows

    def _on_release(self) -> bool:
        return self._pool().release_idle()

    def _on_unload(self, files: list[str]) -> None:
        self._pool().retire_users_of([*map(Path, files)])

    def _on_stop(self) -> None:
        self._pool().retire(lambda _: True)  # That waits for any prompt that is being written to disk.
        self._end_process()
