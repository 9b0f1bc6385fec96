"""Keeps the KV cache of slow prompts on disk, so that later commands need not read them again.

A text is stored in blocks of 32 tokens, one file each. A block's name is a hash of the model, of how it
computes, and of every token up to the block's end. So texts that start alike share their files, and a stale
block is never asked for. A recurrent model's state cannot be cut up, so there one file holds a whole prefix.
"""

import hashlib
import os
import shutil
import tempfile
import time
import zlib
from array import array
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from draftline.backend.context import Context
from draftline.decoding.kv_cache import KvCache, Store
from draftline.decoding.scheduler import ALIGNMENT
from draftline.decoding.slot import Slot
from draftline.storage import folders, records

_FORMAT = 1
_CHECKSUM_BYTES = 4
_FREE_SHARE = 0.1
"""The share of the disk that the cache always leaves free."""
_REST_SECONDS = 3600
_DONE = object()


_Block = tuple[str, bytes | None]
"""A block's name, and its content, or None if the model could not save it."""


class _File(NamedTuple):
    used_at: int
    size: int
    path: Path


class PromptCache:
    """The cache folder, which both models of an engine share. A `most_bytes` of 0 turns it off."""

    def __init__(self, most_bytes: float) -> None:
        self._folder, self._most_bytes = folders.cache("prompts"), most_bytes
        self.is_read = self.is_written = True
        self._written, self._written_since = 0, time.monotonic()
        self.queue: deque[tuple[Slot, Iterator[None]]] = deque()
        """The slots that wait to be stored, each with an iterator that writes one more block at each step."""

    def store_for(self, context: Context) -> Store | None:
        # A model on remote workers is not cached. Each block would take two round trips for each layer, and
        # a block's name depends on how the model computes, which is not known for a worker.
        return _ModelStore(self, context) if self._most_bytes and not context.weights.offload.links else None

    def has(self, name: str) -> bool:
        return os.path.exists(self._folder / name)  # noqa: PTH110 (It never raises.)

    def read(self, name: str) -> bytes | None:
        """Returns a block's content, or None if it is absent or damaged. A damaged file is deleted."""
        with suppress(OSError), (self._folder / name).open("rb", buffering=0) as file:
            checksum, state = file.read(_CHECKSUM_BYTES), file.readall()
            if state and checksum == _checksum(name, state):
                return state
            self.drop(name)
        return None

    def drop(self, name: str) -> None:
        with suppress(OSError):
            (self._folder / name).unlink()

    def touch(self, names: Sequence[str]) -> None:
        """Marks blocks as just used. Later ones count as older, as they are useless without earlier ones."""
        now = time.time_ns()
        for at, name in enumerate(names):
            with suppress(OSError):
                os.utime(self._folder / name, ns=(now - 10**6 * at,) * 2)

    def write(self, blocks: Iterator[_Block], spared: Sequence[str]) -> Iterator[None]:
        """Writes one block at each step, evicting the oldest files to make room, but never the `spared`.

        It stops silently on an error, which only means that the prompt will be read again.
        """
        if time.monotonic() - self._written_since > _REST_SECONDS:
            self._written, self._written_since = 0, time.monotonic()
        with suppress(OSError):
            self._folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._folder.chmod(0o700)
            files, disk = _files(self._folder), shutil.disk_usage(self._folder)
            held = sum(file.size for file in files)
            # Some network folders report no size at all.
            room = min(
                self._most_bytes - held,
                disk.free - _FREE_SHARE * disk.total if disk.total else self._most_bytes,
            )
            keep = set(spared)
            droppable = sorted((file for file in files if file.path.name not in keep), reverse=True)
            for name, state in blocks:
                size = _CHECKSUM_BYTES + len(state or b"")
                # A long batch would otherwise wear the disk out, only to push out what it has just written.
                if not (state and self.is_written and self._written + size <= self._most_bytes):
                    return
                while room < size and droppable:
                    room += (oldest := droppable.pop()).size
                    self.drop(oldest.path.name)
                if room < size:
                    return
                self._write(name, state)
                room, self._written = room - size, self._written + size
                yield

    def _write(self, name: str, state: bytes) -> None:
        """Writes a block atomically, to a file that only its owner can read."""
        handle, partial = tempfile.mkstemp(".partial", ".", self._folder)
        try:
            with os.fdopen(handle, "wb") as file:
                file.writelines((_checksum(name, state), state))
            Path(partial).replace(self._folder / name)
        finally:
            Path(partial).unlink(missing_ok=True)


class _ModelStore:
    """Implements `decoding.kv_cache.Store`."""

    def __init__(self, cache: PromptCache, context: Context) -> None:
        weights = context.weights
        self._cache, self._is_recurrent, self._window = cache, not context.can_branch, weights.window
        self._block = ALIGNMENT if self._is_recurrent else min(weights.window or ALIGNMENT, ALIGNMENT)
        self._incomplete: set[str] = set()
        self._identity = repr(
            (_FORMAT, records.file_identity(weights.path.resolve()), context.arithmetic)
        ).encode()

    def restore(self, cache: KvCache, slot: Slot, tokens: Sequence[int]) -> None:
        names = self._names(tokens) if self._cache.is_read else []
        first = len(slot.tokens) // self._block
        wanted = range(first, len(names))
        if self._is_recurrent:
            wanted = next(
                (range(at, at + 1) for at in reversed(wanted) if self._cache.has(names[at])), range(0)
            )
        for at in wanted:
            if not (state := self._cache.read(names[at])):
                break
            if not self._is_recurrent:
                start = at * self._block
                if (at == first and slot.rewind(tokens[:start]) < start) or not cache.make_room(self._block):
                    break
            if not slot.restore(tokens, (at + 1) * self._block, state):
                self._cache.drop(names[at])
                break
        # A block that was saved after a sliding window had passed it is incomplete, and is usable only with
        # later blocks. If the text ends in such blocks, they are read again, and may then be saved whole.
        end = len(slot.tokens)
        if slot.rewind(slot.tokens) < end:
            self._incomplete.update(names[max(end - self._window, 0) // self._block : end // self._block])

    def keep(self, slot: Slot) -> None:
        names = self._names(slot.tokens)
        if not self._is_recurrent:
            self._cache.queue.append((slot, self._steps(names, names, self._blocks(slot, names))))
            return
        while self.awaits(slot):  # Each queued state is a copy in memory, so they must not pile up.
            self.write_some()
        length, state = slot.snapshot or (0, b"")
        last = names[length // self._block - 1 :][:1] if length and length % self._block == 0 else []
        self._cache.queue.append((slot, self._steps(names, last, ((name, state) for name in last))))

    def awaits(self, slot: Slot) -> bool:
        return any(queued is slot for queued, _ in self._cache.queue)

    def give_up(self, slot: Slot) -> None:
        self._cache.queue = deque(one for one in self._cache.queue if one[0] is not slot)

    @property
    def has_work(self) -> bool:
        return bool(self._cache.queue)

    def write_some(self) -> None:
        if (queue := self._cache.queue) and next(queue[0][1], _DONE) is _DONE:
            queue.popleft()

    def _is_stored(self, name: str) -> bool:
        return name not in self._incomplete and self._cache.has(name)

    def _blocks(self, slot: Slot, names: Sequence[str]) -> Iterator[_Block]:
        for at, name in enumerate(names):
            if not self._is_stored(name):
                self._incomplete.discard(name)
                yield name, slot.model.save(slot.number, at * self._block, (at + 1) * self._block)

    def _steps(self, used: Sequence[str], wanted: Sequence[str], blocks: Iterator[_Block]) -> Iterator[None]:
        if self._cache.is_written and not all(map(self._is_stored, wanted)):
            yield from self._cache.write(blocks, spared=wanted)
        self._cache.touch(used)

    def _names(self, tokens: Sequence[int]) -> list[str]:
        """Returns the file name of each whole block of `tokens`."""
        digest, names = hashlib.sha256(self._identity), []
        for end in range(self._block, len(tokens) + 1, self._block):
            digest.update(array("i", tokens[end - self._block : end]))
            names.append(digest.hexdigest()[:40])
        return names


def _files(folder: Path) -> list[_File]:
    found = []
    for path in folder.iterdir():
        with suppress(OSError):  # Another command may be dropping it.
            found.append(_File((stat := path.stat()).st_mtime_ns, stat.st_size, path))
    return found


def _checksum(name: str, state: bytes) -> bytes:
    return zlib.crc32(state, zlib.crc32(name.encode())).to_bytes(_CHECKSUM_BYTES)
