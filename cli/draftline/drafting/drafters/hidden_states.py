"""The main model's hidden states, kept from its passes until a head has read them."""

import zlib
from array import array
from collections import OrderedDict
from collections.abc import Iterator, Sequence

import numpy as np

from draftline.decoding.model import States
from draftline.decoding.slot import Reading

_MOST_BYTES = 2**28


class HiddenStates:
    """Each state is keyed by a hash of its owner and the text up to its token, so requests can share it."""

    def __init__(self, width: int) -> None:
        self._rows: OrderedDict[int, States] = OrderedDict()
        self._zeros, self._most = np.zeros(width, np.float32), _MOST_BYTES // (4 * width)
        self.missed = 0
        """How many requested states were missing, because the main model took their tokens from a cache."""

    def add(self, reading: Reading, rows: States) -> None:
        """Keeps the states of a reading's last tokens. Call this before the slot's `note_read`."""
        keys = [*_keys(reading.slot.owner, reading.slot.tokens, reading.chain)]
        of_rows = keys[-1:]
        for token, parent in zip(reading.tokens, reading.parents, strict=True):
            of_rows.append(_key([token], of_rows[parent]))
        for key, row in zip([*keys, *of_rows[1:]][reading.width - len(rows) :], rows, strict=True):
            self._rows[key] = row.copy()
            self._rows.move_to_end(key)
        while len(self._rows) > self._most:
            self._rows.popitem(last=False)

    def of(self, owner: str, text: Sequence[int], start: int, end: int) -> States:
        """Returns the states of `text[start:end]`. A missing state is zeros, as is the one at position -1."""
        first = max(start, 0)
        found = [self._rows.get(key) for key in _keys(owner, text[:first], text[first : max(end, 0)])]
        self.missed += sum(row is None for row in found)
        rows = [self._zeros if row is None else row for row in [*[None] * (min(first, end) - start), *found]]
        return np.array(rows, np.float32).reshape(-1, len(self._zeros))

    def known_until(self, owner: str, text: Sequence[int], start: int, end: int) -> int:
        """Returns the index after the last token of `text[start:end]` that has a state, or else `start`."""
        keys = enumerate(_keys(owner, text[:start], text[start:end]), start + 1)
        return max((at for at, key in keys if key in self._rows), default=start)

    def forget(self) -> None:
        self._rows.clear()
        self.missed = 0


def _key(tokens: Sequence[int], before: int) -> int:
    return zlib.crc32(array("i", tokens), before)


def _keys(owner: str, before: Sequence[int], tokens: Sequence[int]) -> Iterator[int]:
    key = _key(before, zlib.crc32(ascii(owner).encode()))
    for token in tokens:
        yield (key := _key([token], key))
