"""Fills llama.cpp's batch with the tokens of one pass."""

import ctypes
from collections.abc import Sequence
from typing import Literal

import llama_cpp

from draftline.backend.sequences import SCRATCH, Place
from draftline.decoding.model import DeviceStates, Read, States, are_on_device
from draftline.errors import RunError

StatesAs = Literal["state", "embedding", "alone"]
"""How a head takes a hidden state: beside its token (in one of two ways), or `alone` in place of it."""

_SETTERS = {
    "state": llama_cpp.llama_batch_ext_set_embd_state,
    "embedding": llama_cpp.llama_batch_ext_set_embd_token,
}


class _Limits(ctypes.Structure):
    """The first fields of llama.cpp's batch struct."""

    _fields_ = (("tokens", ctypes.c_size_t), ("widths", ctypes.c_size_t * 3), ("sequences", ctypes.c_int32))


class Batch:
    def __init__(self, context: llama_cpp.llama_context_p, capacity: int) -> None:
        self.handle = llama_cpp.llama_batch_ext_init(context)
        self.width = self._highest = 0
        self._limits: _Limits | None = None
        self.positions, self.owners = (ctypes.c_int32 * capacity)(), (ctypes.c_int32 * capacity)()
        """The position of each token in the batch, and the slot that owns it."""
        self._position = (ctypes.c_int32 * 4)()

    def allow_all_sequences(self, context: llama_cpp.llama_context_p) -> None:
        """Lets the batch use all 256 sequences, and not just the context's `n_seq_max`.

        A unified cache accepts any of them; only the batch enforces the limit. `n_seq_max` has to stay small,
        as it also sizes the reserved graph and a sliding window's cache. No call sets the two apart, so this
        writes to the batch's private field: one more reason to pin llama-cpp-python exactly.
        """
        limits = ctypes.cast(self.handle, ctypes.POINTER(_Limits)).contents
        expected = llama_cpp.llama_n_batch(context), llama_cpp.llama_n_seq_max(context)
        if (limits.tokens, limits.sequences) != expected:
            raise RunError("This is not the llama.cpp that draftline was made for: install draftline again.")
        self._limits = limits

    def clear(self) -> None:
        llama_cpp.llama_batch_ext_clear(self.handle)
        self.width = self._highest = 0

    def add(self, read: Read, places: Sequence[Place], states_as: StatesAs = "state") -> None:
        handle, end = self.handle, self.width + len(places) - read.padding
        self._allow(max([max(place.sequences) for place in places]))
        for row, (position, (own, *others)) in enumerate(places):
            if read.states is None:
                at = llama_cpp.llama_batch_ext_add_token(handle, own, read.tokens[row])
            else:
                at = self._add_with_state(own, read.tokens[row], read.states[row : row + 1], states_as)
            if at != self.width:
                raise ValueError(f"token {read.tokens[row]} of sequence {own} does not fit in the batch")
            for sequence in others:
                llama_cpp.llama_batch_ext_add_seq(handle, at, sequence)
            self._finish(position, read.slot, is_scored=end - read.outputs <= at < end)

    def pad(self, width: int, sequences: Sequence[int]) -> None:
        """Fills the batch with scored tokens that no other token sees. They use all of `sequences`."""
        first, own = self.width, sequences[0]
        self._allow(max(sequences))
        for position in range(width - first):
            llama_cpp.llama_batch_ext_add_token(self.handle, own, 0)
            self._finish(position, own, is_scored=True)
        for sequence in sequences[1:]:
            llama_cpp.llama_batch_ext_add_seq(self.handle, first, sequence)

    def _add_with_state(self, sequence: int, token: int, states: States | DeviceStates, how: StatesAs) -> int:
        """`states` has one row. Returns the token's place in the batch, or a negative number."""
        if how == "alone":
            return int(llama_cpp.llama_batch_ext_add_embd(self.handle, sequence, _embedding(states[0])))
        at: int = llama_cpp.llama_batch_ext_add_token(self.handle, sequence, token)
        if are_on_device(states):
            return at if llama_cpp.llama_batch_ext_set_embd_state_row(self.handle, at, int(states[0])) else -1
        return at if _SETTERS[how](self.handle, at, _embedding(states[0])) else -1

    def _allow(self, sequence: int) -> None:
        """llama.cpp checks every pair of the sequences that are allowed, which takes 0.1 ms for all 256."""
        self._highest = max(self._highest, sequence)
        if self._limits:
            self._limits.sequences = self._highest + 1

    def add_unplaced(self, states: States) -> None:
        """Adds hidden states as input to an encoder, which has no cache to place them in."""
        for position, row in enumerate(states):
            if llama_cpp.llama_batch_ext_add_embd(self.handle, SCRATCH, _embedding(row)) != self.width:
                raise ValueError("a state does not fit in the batch")
            self._finish(position, 0, is_scored=True)

    def _finish(self, position: int, owner: int, *, is_scored: bool) -> None:
        self._position[:3] = [position] * 3  # A state has one for each section of M-RoPE.
        llama_cpp.llama_batch_ext_set_pos(self.handle, self.width, self._position)
        if is_scored:
            llama_cpp.llama_batch_ext_set_output_logits(self.handle, self.width, True)
        self.positions[self.width], self.owners[self.width] = position, owner
        self.width += 1

    def close(self) -> None:
        llama_cpp.llama_batch_ext_free(self.handle)


def _embedding(row: States) -> llama_cpp.llama_embd:
    return llama_cpp.llama_embd(row.ctypes.data_as(ctypes.POINTER(ctypes.c_float)), 1, len(row))
