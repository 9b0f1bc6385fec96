"""Takes the main model's hidden states from its passes, for a trained head."""

import ctypes
from collections.abc import Sequence

import llama_cpp
import numpy as np

from draftline.decoding.model import DeviceStates, Read, States, are_on_device


class Tap:
    """Makes a main model expose its hidden states: the inputs of `layers`, concatenated for each token.

    An index one past the last layer, or an empty list, selects the final hidden state. The architecture must
    expose these states, or llama.cpp aborts. With `only_scored`, Gemma 4 can leave out the last layers for
    the rest of a prompt.
    """

    def __init__(
        self, context: llama_cpp.llama_context_p, layers: Sequence[int], *, only_scored: bool
    ) -> None:
        self._context, model = context, llama_cpp.llama_get_model(context)
        self._last = llama_cpp.llama_model_n_layer(model)
        self._layers, self._each = layers or [self._last], llama_cpp.llama_model_n_embd(model)
        self.width = len(self._layers) * self._each
        self._only_scored, self._is_on_device = only_scored, False
        self._by_slot: dict[int, list[States | DeviceStates]] = {}
        for layer in self._layers:
            if layer == self._last:
                llama_cpp.llama_set_embeddings_nextn(context, True, only_scored)
            else:
                llama_cpp.llama_set_embeddings_layer_inp(context, layer, True)

    def leave_on_device(self, head: llama_cpp.llama_context_p) -> None:
        """Does nothing unless the head can read them there, as an MTP head on the same GPU can."""
        is_kept = llama_cpp.llama_set_embeddings_nextn_dev(self._context, True)
        self._is_on_device = is_kept and llama_cpp.llama_set_ctx_state_src(head, self._context)
        if not self._is_on_device:
            llama_cpp.llama_set_ctx_state_src(head, None)
            llama_cpp.llama_set_embeddings_nextn_dev(self._context, False)

    def clear(self) -> None:
        self._by_slot = {}

    def before_pass(self) -> None:
        """Saves the states that have been kept since `clear`, as the pass will overwrite those on a GPU."""
        for parts in self._by_slot.values():
            parts[:] = map(self.on_host, parts)

    def after_pass(self, reads: Sequence[Read]) -> None:
        counts = [read.outputs if self._only_scored else len(read.tokens) for read in reads]
        states = self._of_last_pass(sum(counts))
        for read, count in zip(reads, counts, strict=True):
            self._by_slot.setdefault(read.slot, []).append(states[: count - read.padding])
            states = states[count:]

    def of(self, slot: int) -> States | DeviceStates:
        """Returns the states of the tokens that a slot has read since `clear`."""
        parts = self._by_slot[slot]
        return parts[0] if len(parts) == 1 else np.concatenate([*map(self.on_host, parts)])

    def on_host(self, states: States | DeviceStates) -> States:
        if not are_on_device(states):
            return np.asarray(states, np.float32)
        first = int(states.min(initial=states.max(initial=0)))
        rows = np.empty((int(states.max(initial=0)) + 1 - first, self.width), np.float32)
        target = rows.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
        if not llama_cpp.llama_get_embeddings_nextn_rows(self._context, first, len(rows), target):
            raise ValueError(f"the GPU has no states from row {first}")
        return rows[states - first]

    def _of_last_pass(self, tokens: int) -> States | DeviceStates:
        if not tokens:
            return np.empty((0, self.width), np.float32)
        if self._is_on_device:
            return np.arange(tokens, dtype=np.int32)
        starts = (
            llama_cpp.llama_get_embeddings_nextn(self._context)
            if layer == self._last
            else llama_cpp.llama_get_embeddings_layer_inp(self._context, layer)
            for layer in self._layers
        )
        return np.concatenate(
            [np.ctypeslib.as_array(start, (tokens, self._each)) for start in starts], axis=1
        )
