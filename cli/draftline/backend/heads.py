"""Runs trained draft heads, such as MTP, and taps the main model's hidden states for them."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import llama_cpp
import numpy as np

from draftline.backend.context import BANNED, Context
from draftline.backend.sequences import Place, Sequences
from draftline.backend.weights import Weights
from draftline.decoding.model import Logits, Read, States
from draftline.storage import records


class Tap:
    """Makes a main model expose its hidden states: the inputs of `layers`, concatenated for each token.

    An index one past the last layer, or an empty list, selects the final hidden state. The architecture must
    expose these states, or llama.cpp aborts. With `only_scored`, Gemma 4 can leave out the last layers for
    the rest of a prompt.
    """

    def __init__(self, main: Context, layers: Sequence[int], *, only_scored: bool = False) -> None:
        self._context, model = main.handle, main.weights.handle
        self._last = llama_cpp.llama_model_n_layer(model)
        self._layers, self._each = layers or [self._last], llama_cpp.llama_model_n_embd(model)
        self.width = len(self._layers) * self._each
        for layer in self._layers:
            if layer == self._last:
                llama_cpp.llama_set_embeddings_nextn(self._context, True, only_scored)
            else:
                llama_cpp.llama_set_embeddings_layer_inp(self._context, layer, True)
        main.tap, main.taps_only_scored = self.of_last_pass, only_scored

    def of_last_pass(self, tokens: int) -> States:
        if not tokens:
            return np.empty((0, self.width), np.float32)
        starts = (
            llama_cpp.llama_get_embeddings_nextn(self._context)
            if layer == self._last
            else llama_cpp.llama_get_embeddings_layer_inp(self._context, layer)
            for layer in self._layers
        )
        return np.concatenate(
            [np.ctypeslib.as_array(start, (tokens, self._each)) for start in starts], axis=1
        )


class HeadContext(Context):
    """Implements `drafting.drafters.head.Head`. It must be closed before the main model."""

    is_head = True
    skipped = 0
    _type = llama_cpp.LLAMA_CONTEXT_TYPE_DEFAULT

    def __init__(self, weights: Weights, main: Context, **options: Any) -> None:
        self._main = main
        super().__init__(weights, **options)
        self._width: int = llama_cpp.llama_model_n_embd(weights.handle)
        self.arithmetic = (
            *self.arithmetic,
            records.file_identity(main.weights.path.resolve()),
            main.arithmetic,
        )
        llama_cpp.llama_set_embeddings_nextn(self.handle, True, True)

    def extend(self, reads: Sequence[Read]) -> Logits:
        logits = np.asarray(super().extend(reads))
        return np.maximum(logits, BANNED, out=logits)  # A head may score only some tokens, and the rest -inf.

    def encode(self, states: States) -> States:
        return states

    def own_states(self, count: int) -> States:
        if not count:
            return np.empty((0, self._width), np.float32)
        return np.ctypeslib.as_array(
            llama_cpp.llama_get_embeddings_nextn(self.handle), (count, self._width)
        ).copy()

    def _parameters(self, threads: int) -> llama_cpp.llama_context_params:
        params = super()._parameters(threads)
        params.ctx_other, params.ctx_type = self._main.handle, self._type
        return params


class MtpContext(HeadContext):
    _type = llama_cpp.LLAMA_CONTEXT_TYPE_MTP


class AssistantContext(MtpContext):
    """Implements `drafting.drafters.assistant.Assistant`. It attends to the main model's cache."""

    def __init__(self, weights: Weights, main: Context, **options: Any) -> None:
        super().__init__(weights, main, **options)
        self._width = llama_cpp.llama_model_n_embd_out(weights.handle)

    def score(self, reads: Sequence[Read]) -> Logits:
        slots = self._main.slots
        assert isinstance(slots, Sequences)
        # It stores nothing, but llama.cpp looks for free cells all the same.
        slots.make_room(width := sum(read.outputs for read in reads))
        self._batch.clear()
        self.was_cold = False
        with ExitStack() as lent:
            for read in reads:
                sequence = lent.enter_context(slots.prefix(read.slot, read.start))
                self._batch.add(read, [Place(read.start, [sequence])] * len(read.tokens))
            self._run_batch()
        logits = self._logits(width)
        self.weights.check()
        return logits

    def _parameters(self, threads: int) -> llama_cpp.llama_context_params:
        params, main = super()._parameters(threads), self._main._parameters(threads)
        params.type_k, params.type_v = main.type_k, main.type_v
        return params


class EagleContext(HeadContext):
    states_as, skipped = "embedding", 1

    def encode(self, states: States) -> States:
        """Runs EAGLE-3's encoder, which fuses the states of three layers into one."""
        encoded = [self.own_states(0)]
        for start in range(0, len(states), self.chunk_size):
            self._batch.clear()
            self._batch.add_unplaced(rows := states[start : start + self.chunk_size])
            self._process(llama_cpp.LLAMA_PROCESS_TYPE_ENCODE)
            encoded.append(self.own_states(len(rows)))
        return np.concatenate(encoded)


class DFlashContext(HeadContext):
    states_as = "alone"

    def __init__(self, weights: Weights, main: Context, **options: Any) -> None:
        super().__init__(weights, main, **options)
        self.mask_token: int = llama_cpp.llama_vocab_mask(llama_cpp.llama_model_get_vocab(weights.handle))
        llama_cpp.llama_set_causal_attn(self.handle, weights.metadata("dflash.attention.causal") == "true")
