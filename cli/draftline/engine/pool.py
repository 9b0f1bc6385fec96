"""Keeps several pairs loaded, for warm commands and for the server, and unloads those that are idle."""

import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Self

from draftline.engine.engine import Engine
from draftline.engine.loaded_pair import LoadedPair
from draftline.engine.notes import Notes
from draftline.errors import NoRoomError
from draftline.models.choose import shards
from draftline.models.header import Header
from draftline.placement import memory
from draftline.placement.pair import Pair
from draftline.settings.resolve import as_options
from draftline.settings.schema import Settings
from draftline.storage import records, sockets

FOR_EVER = float("inf")
_SWEEP_SECONDS = 0.25
_NAMES_OF_FILES = ("model", "draft", "lora", "offline")


class Wanted:
    """A pair that is on disk, with the options to load it by and the state of its files just now."""

    def __init__(self, settings: Settings, pair: Pair) -> None:
        self.settings, self.pair = settings, pair
        main, draft = [*_files_of(pair.main), *settings.lora], _files_of(pair.draft)
        self.files = {path: records.file_identity(path) for path in (*main, *draft)}
        options = as_options(settings, "engine")
        self.main = [
            *map(self.files.get, main),
            *(options[name] for name in options if name not in _NAMES_OF_FILES),
        ]
        """Equal for two loads whose main models would be the same. `draft` is so for their drafts."""
        self.draft = [*map(self.files.get, draft), pair.draft and pair.draft.part, pair.draft_failure]

    @property
    def is_stale(self) -> bool:
        return any(records.file_identity(path) != identity for path, identity in self.files.items())

    def is_like(self, other: "Wanted") -> bool:
        """Whether both have the same main model, and the same name for their draft."""
        return (self.main, self.settings.draft) == (other.main, other.settings.draft)


def _files_of(header: Header | None) -> list[Path]:
    return [header.path.with_name(name) for name in shards(header.path.name)] if header else []


@dataclass(eq=False)
class Entry:
    wanted: Wanted
    pair: LoadedPair
    users: int = 1
    last_used: float = field(default_factory=time.monotonic)
    keep_alive: float = 0.0
    """The seconds that it stays after `last_used`, as its last user chose."""
    is_retired: bool = False
    """If so, it gets no new users, and is unloaded when the last one leaves."""

    @property
    def seconds_left(self) -> float:
        return 0.0 if self.is_retired else max(self.last_used + self.keep_alive - time.monotonic(), 0.0)

    def serves(self, wanted: Wanted) -> bool:
        if self.is_retired or (wanted.settings.is_draft_required and self.pair.planner.draft_failure):
            return False
        if not wanted.settings.drafts_with("model"):  # A later request may still ask for its draft.
            return self.wanted.is_like(wanted)
        return (self.wanted.main, self.wanted.draft) == (wanted.main, wanted.draft)


class ModelPool:
    """Any thread may use it. `batch_size` is as for `Engine.from_settings`.

    An idle pair for which `is_outdated` returns True is unloaded before its time.
    """

    def __init__(self, batch_size: int = 1, is_outdated: Callable[[Wanted], bool] = lambda _: False) -> None:
        self._batch_size, self._is_outdated, self._taken_before = batch_size, is_outdated, memory.taken()
        self.entries: list[Entry] = []
        self._lock, self._loading, self._unloading = threading.Lock(), threading.Lock(), threading.Lock()
        self._closed = threading.Event()
        self._sweeper = threading.Thread(target=self._sweep, name="draftline-pool", daemon=True)
        self._sweeper.start()

    def engine(
        self, wanted: Wanted, notes: Notes, keep_alive: float, deadline: float | None = None
    ) -> Engine:
        """Returns an engine on the pair, which is loaded if need be. It stays until that engine is closed.

        After that it stays for `keep_alive` seconds, unless its memory is needed. One that is kept `FOR_EVER`
        makes way only for another of the pool's pairs.

        If busy pairs hold the memory that it needs, it waits for them until `time.monotonic()` reaches
        `deadline`, and then fails. With no deadline it loads all the same, as a process of its own would.
        """
        if not (entry := self._take(wanted)):
            with self._loading:
                entry = self._take(wanted) or self._load(wanted, notes, deadline)
        return Engine.sharing(entry.pair, wanted.settings, notes, partial(self._leave, entry, keep_alive))

    def has(self, wanted: Wanted) -> bool:
        return any(entry.serves(wanted) for entry in self.entries)

    def retire(self, is_meant: Callable[[Wanted], bool]) -> None:
        """Unloads these pairs: the idle ones now, and the others when their last user leaves."""
        for entry in self.entries:
            entry.is_retired |= is_meant(entry.wanted)
        while self._unload_one(lambda entry: entry.is_retired):
            pass

    def retire_users_of(self, files: Collection[Path]) -> None:
        real = {path.resolve() for path in files}
        self.retire(lambda wanted: any(path.resolve() in real for path in wanted.files))

    def release_idle(self) -> bool:
        """Unloads the pair that has been idle longest. Returns False if none is idle."""
        return self._unload_one(lambda entry: True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        self._closed.set()
        self._sweeper.join()
        for entry in self.entries:
            if kind and not issubclass(kind, Exception):  # After Ctrl-C, nobody wants to wait for the disk.
                entry.pair.prompt_cache.is_written = False
            entry.pair.close()

    def _take(self, wanted: Wanted) -> Entry | None:
        with self._lock:
            if entry := next((entry for entry in self.entries if entry.serves(wanted)), None):
                entry.users += 1
            return entry

    def _leave(self, entry: Entry, keep_alive: float) -> None:
        with self._lock:
            entry.users, entry.last_used = entry.users - 1, time.monotonic()
            if FOR_EVER in (keep_alive, entry.keep_alive):
                entry.keep_alive = FOR_EVER
            else:  # A model that is read from disk holds all the free memory, and may fit the next time.
                entry.keep_alive = 0.0 if entry.pair.is_streamed else keep_alive

    def _load(self, wanted: Wanted, notes: Notes, deadline: float | None) -> Entry:
        self.retire(wanted.is_like)
        make_room = partial(self._make_room, wanted, deadline)
        pair = LoadedPair(wanted.settings, wanted.pair, notes, self._batch_size, make_room, self._promised)
        entry = Entry(wanted, pair)
        with self._lock:
            self.entries = [*self.entries, entry]  # Never changed in place, so that readers need no lock.
        return entry

    def _promised(self) -> int:
        """A pair takes memory only as it runs, so the system's figure leaves some out."""
        return max(
            sum(entry.pair.host_bytes for entry in self.entries) - memory.taken() + self._taken_before, 0
        )

    def _make_room(self, wanted: Wanted, deadline: float | None) -> bool:
        if self.release_idle() or sockets.release_idle():
            return True
        if deadline is None or not self.entries:
            return False
        if time.monotonic() > deadline or self._closed.wait(_SWEEP_SECONDS):
            raise NoRoomError(
                f"{wanted.pair.main.path.name} does not fit beside the models that are busy: try again later."
            )
        return True

    def _unload_one(self, is_meant: Callable[[Entry], bool]) -> bool:
        with self._unloading:
            with self._lock:
                idle = [entry for entry in self.entries if not entry.users and is_meant(entry)]
                if not (oldest := min(idle, key=lambda entry: entry.last_used, default=None)):
                    return False
                self.entries = [entry for entry in self.entries if entry is not oldest]
            oldest.pair.close()
        return True

    def _sweep(self) -> None:
        def is_due(entry: Entry) -> bool:
            left = entry.seconds_left
            is_short = left != FOR_EVER and memory.available() < memory.margin()
            return not left or is_short or self._is_outdated(entry.wanted)

        while not self._closed.wait(_SWEEP_SECONDS):
            self._unload_one(is_due)
