"""Keeps the KV cache of slow prompts on disk, so that later commands need not read them again.

A text is stored in blocks of 32 tokens, one file each. A block's name is a hash of the model, of how it
computes, of the text's owner, and of every token up to the block's end. So an owner's texts that start alike
share their files, and a stale block is never asked for. A recurrent model's state cannot be cut up, so there
one file holds a whole prefix.

The engine loop only copies blocks out of the model. Another thread writes and evicts the files.
"""

import hashlib
import threading
import time
from array import array
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from draftline.backend.context import Context
from draftline.decoding.kv_cache import KvCache, Store
from draftline.decoding.scheduler import ALIGNMENT
from draftline.decoding.slot import Slot
from draftline.engine.block_files import BlockFiles
from draftline.storage import records

_FORMAT = 1
_MOST_UNWRITTEN_BYTES = 2**28
_MOST_QUEUED_STATES = 4
_DONE = object()


class UnsavedOwner(str):
    """An owner whose prompts are neither looked up on disk nor written there."""


class PromptCache:
    """The cache that both models of an engine share. A `most_bytes` of 0 turns it off."""

    def __init__(self, most_bytes: float) -> None:
        self.files, self._is_on = BlockFiles(most_bytes), bool(most_bytes)
        self.is_read = self.is_written = True
        self.queue: deque[tuple[Slot | None, Iterator[None]]] = deque()
        """The slots that wait to be stored, each with an iterator that copies one more block at each step."""
        self.unwritten: deque[tuple[int, Callable[[], None]]] = deque()
        """The writer's tasks, each with the bytes that it holds."""
        self._writer: threading.Thread | None = None

    def store_for(self, context: Context) -> Store | None:
        # A model on remote workers is not cached. Each block would take two round trips for each layer, and
        # a block's name depends on how the model computes, which is not known for a worker.
        return _ModelStore(self, context) if self._is_on and not context.weights.offload.links else None

    @property
    def is_backlogged(self) -> bool:
        return sum(size for size, _ in self.unwritten.copy()) >= _MOST_UNWRITTEN_BYTES

    def copy_block(self) -> bool:
        """Hands one more block to the writer. Returns False if there is none, or the disk is behind."""
        can_copy = bool(self.queue) and not self.is_backlogged
        if can_copy and next(self.queue[0][1], _DONE) is _DONE:
            self.queue.popleft()
        if self.unwritten and not (self._writer and self._writer.is_alive()):
            self._writer = threading.Thread(target=self._write_all, name="draftline-prompt-cache")
            try:
                self._writer.start()
            except RuntimeError:  # The interpreter is shutting down.
                self.unwritten.clear()
        return can_copy

    def _write_all(self) -> None:
        while self.unwritten:
            try:
                if self.is_written:
                    self.unwritten[0][1]()
            finally:
                self.unwritten.popleft()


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
        names = self._names(slot.owner, tokens) if self._cache.is_read else []
        first = len(slot.tokens) // self._block
        wanted = range(first, len(names))
        if self._is_recurrent:
            wanted = next(
                (range(at, at + 1) for at in reversed(wanted) if self._cache.files.has(names[at])), range(0)
            )
        for at in wanted:
            if not (state := self._cache.files.read(names[at])):
                break
            if not self._is_recurrent:
                start = at * self._block
                if (at == first and slot.rewind(tokens[:start]) < start) or not cache.make_room(self._block):
                    break
            if not slot.restore(tokens, (at + 1) * self._block, state):
                self._cache.files.drop(names[at])
                break
        # A block that was saved after a sliding window had passed it is incomplete, and is usable only with
        # later blocks. If the text ends in such blocks, they are read again, and may then be saved whole.
        end = len(slot.tokens)
        if slot.rewind(slot.tokens) < end:
            self._incomplete.update(names[max(end - self._window, 0) // self._block : end // self._block])

    def keep(self, slot: Slot) -> None:
        names = self._names(slot.owner, slot.tokens)
        if not self._is_recurrent:
            self._cache.queue.append((slot, self._steps(names, names, self._blocks(slot, names))))
            return
        length, state = slot.snapshot or (0, b"")
        last = names[length // self._block - 1 :][:1] if length and length % self._block == 0 else []
        # Each queued state is a copy in memory, so they must not pile up.
        if sum(queued is None for queued, _ in self._cache.queue) < _MOST_QUEUED_STATES:
            self._cache.queue.append((None, self._steps(names, last, ((name, state) for name in last))))

    def awaits(self, slot: Slot) -> bool:
        return any(queued is slot for queued, _ in self._cache.queue)

    def give_up(self, slot: Slot) -> None:
        self._cache.queue = deque(one for one in self._cache.queue if one[0] is not slot)

    @property
    def has_work(self) -> bool:
        return bool(self._cache.queue or self._cache.unwritten)

    def write_some(self, *, is_idle: bool) -> None:
        if not self._cache.copy_block() and is_idle and self.has_work:
            time.sleep(0.001)

    def finish(self, slot: Slot) -> None:
        while self.awaits(slot) and self._cache.copy_block():
            pass
        self.give_up(slot)

    def _is_stored(self, name: str) -> bool:
        return name not in self._incomplete and self._cache.files.has(name)

    def _blocks(self, slot: Slot, names: Sequence[str]) -> Iterator[tuple[str, bytes | None]]:
        for at, name in enumerate(names):
            if not self._is_stored(name):
                self._incomplete.discard(name)
                yield name, slot.model.save(slot.number, at * self._block, (at + 1) * self._block)

    def _steps(
        self, used: Sequence[str], wanted: Sequence[str], blocks: Iterator[tuple[str, bytes | None]]
    ) -> Iterator[None]:
        files, unwritten = self._cache.files, self._cache.unwritten
        if not all(map(self._is_stored, wanted)):
            unwritten.append((0, partial(files.begin, wanted)))
            for name, state in blocks:
                if not (state and self._cache.is_written):
                    break
                unwritten.append((len(state), partial(files.write, name, state)))
                yield
        unwritten.append((0, partial(files.touch, used)))

    def _names(self, owner: str, tokens: Sequence[int]) -> list[str]:
        """Returns the file name of each whole block of `tokens`."""
        if isinstance(owner, UnsavedOwner):
            return []
        digest, names = hashlib.sha256(self._identity), []
        if owner:  # The default owner's files have the names that earlier releases gave them.
            digest.update(ascii(owner).encode())
        for end in range(self._block, len(tokens) + 1, self._block):
            digest.update(array("i", tokens[end - self._block : end]))
            names.append(digest.hexdigest()[:40])
        return names
