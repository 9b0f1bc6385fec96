"""The main model's hidden states, kept from its passes until a head has read them."""

import zlib
from array import array
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from draftline.decoding.model import DeviceStates, States, are_on_device
from draftline.decoding.slot import Reading

_MOST_BYTES = 2**28


@dataclass
class _OnDevice:
    """The states of one reading of the main model's last pass."""

    rows: dict[int, int]
    was_read: bool = False
    """If the head has taken some, it has all that it needs of them, and they need never leave the GPU."""


class HiddenStates:
    """Each state is keyed by a hash of its owner and the text up to its token, so requests can share it."""

    def __init__(self, width: int, fetch: Callable[[DeviceStates], States]) -> None:
        self._rows: OrderedDict[int, States] = OrderedDict()
        self._zeros, self._most, self._fetch = np.zeros(width, np.float32), _MOST_BYTES // (4 * width), fetch
        self._on_device: list[_OnDevice] = []
        self._forgets_read = False
        self.missed = 0
        """How many requested states were missing, because the main model took their tokens from a cache."""

    def add(self, reading: Reading, states: States | DeviceStates) -> None:
        """Keeps the states of a reading's last tokens. Call this before the slot's `note_read`."""
        keys = [*_keys(reading.slot.owner, reading.slot.tokens, reading.chain)]
        of_rows = keys[-1:]
        for token, parent in zip(reading.tokens, reading.parents, strict=True):
            of_rows.append(_key([token], of_rows[parent]))
        keys = [*keys, *of_rows[1:]][reading.width - len(states) :]
        if are_on_device(states):
            self._on_device.append(_OnDevice(dict(zip(keys, states.tolist(), strict=True))))
        else:
            self._store(keys, np.asarray(states, np.float32))

    def save_unread(self) -> None:
        """Copies from the GPU what a head may yet ask for, before the next pass overwrites it."""
        self._save([one for one in self._on_device if not one.was_read])
        self._on_device = []

    def of(self, owner: str, text: Sequence[int], start: int, end: int) -> States | DeviceStates:
        """Returns the states of `text[start:end]`. A missing state is zeros, as is the one at position -1."""
        first = max(start, 0)
        keys = [*_keys(owner, text[:first], text[first : max(end, 0)])]
        for one in self._on_device:
            if keys and start >= 0 and one.rows.keys() >= {*keys}:
                one.was_read = self._forgets_read = True
                return np.array([one.rows[key] for key in keys], np.int32)
        self._save([one for one in self._on_device if not one.rows.keys().isdisjoint(keys)])
        found = [self._rows.get(key) for key in keys]
        # A prompt that leaves a shared prefix needs one state from before there. That one does little harm.
        self.missed += sum(row is None for row in found[self._forgets_read :])
        rows = [self._zeros if row is None else row for row in [*[None] * (min(first, end) - start), *found]]
        return np.array(rows, np.float32).reshape(-1, len(self._zeros))

    def known_until(self, owner: str, text: Sequence[int], start: int, end: int) -> int:
        """Returns the index after the last token of `text[start:end]` that has a state, or else `start`."""
        keys = enumerate(_keys(owner, text[:start], text[start:end]), start + 1)
        on_device = {key for one in self._on_device for key in one.rows}
        return max((at for at, key in keys if key in self._rows or key in on_device), default=start)

    def forget(self) -> None:
        self._rows.clear()
        self._on_device, self.missed = [], 0

    def _save(self, groups: Sequence[_OnDevice]) -> None:
        if rows := {key: row for one in groups for key, row in one.rows.items()}:
            self._store([*rows], self._fetch(np.array([*rows.values()], np.int32)))
        for one in groups:
            one.rows = {}

    def _store(self, keys: Sequence[int], states: States) -> None:
        for key, row in zip(keys, states, strict=True):
            self._rows[key] = row.copy()
            self._rows.move_to_end(key)
        while len(self._rows) > self._most:
            self._rows.popitem(last=False)


def _key(tokens: Sequence[int], before: int) -> int:
    return zlib.crc32(array("i", tokens), before)


def _keys(owner: str, before: Sequence[int], tokens: Sequence[int]) -> Iterator[int]:
    key = _key(before, zlib.crc32(ascii(owner).encode()))
    for token in tokens:
        yield (key := _key([token], key))
