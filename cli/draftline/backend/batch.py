"""The tokens of one pass, as llama.cpp takes them."""

import ctypes
from collections.abc import Sequence

import llama_cpp

from draftline.backend.sequences import SEQUENCES, Place
from draftline.decoding.model import Read
from draftline.errors import RunError


class _Limits(ctypes.Structure):
    """How llama.cpp's batch begins."""

    _fields_ = (("tokens", ctypes.c_size_t), ("widths", ctypes.c_size_t * 3), ("sequences", ctypes.c_int32))


class Batch:
    def __init__(self, context: llama_cpp.llama_context_p, capacity: int) -> None:
        self.handle = llama_cpp.llama_batch_ext_init(context)
        self.width = 0
        self.positions, self.owners = (ctypes.c_int32 * capacity)(), (ctypes.c_int32 * capacity)()
        """Of each token. Its owner is its slot."""
        self._position = ctypes.c_int32()

    def allow_all_sequences(self, context: llama_cpp.llama_context_p) -> None:
        """A unified cache takes any of the 256, and only the batch holds them to the context's `n_seq_max`.

        That number also sizes the reserved graph and a sliding window's cache, so it has to be small. No call
        sets the two apart, which leaves the batch's own field: one more reason for the exact pin.
        """
        limits = ctypes.cast(self.handle, ctypes.POINTER(_Limits)).contents
        expected = llama_cpp.llama_n_batch(context), llama_cpp.llama_n_seq_max(context)
        if (limits.tokens, limits.sequences) != expected:
            raise RunError("This is not the llama.cpp that draftline was made for: install draftline again.")
        limits.sequences = SEQUENCES

    def clear(self) -> None:
        llama_cpp.llama_batch_ext_clear(self.handle)
        self.width = 0

    def add(self, read: Read, places: Sequence[Place]) -> None:
        handle, position = self.handle, ctypes.byref(self._position)
        first_scored = self.width + len(places) - read.outputs
        for token, (self._position.value, (own, *others)) in zip(read.tokens, places, strict=True):
            at = llama_cpp.llama_batch_ext_add_token(handle, own, token)
            if at != self.width:
                raise ValueError(f"token {token} of sequence {own} does not fit in the batch")
            llama_cpp.llama_batch_ext_set_pos(handle, at, position)
            for sequence in others:
                llama_cpp.llama_batch_ext_add_seq(handle, at, sequence)
            if at >= first_scored:
                llama_cpp.llama_batch_ext_set_output_logits(handle, at, True)
            self.positions[at], self.owners[at] = self._position.value, read.slot
            self.width += 1

    def close(self) -> None:
        llama_cpp.llama_batch_ext_free(self.handle)
