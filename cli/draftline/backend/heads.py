"""Runs trained draft heads, such as MTP."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import llama_cpp
import numpy as np

from draftline.backend.context import BANNED, Context
from draftline.backend.sequences import Place, Sequences
from draftline.backend.weights import Weights
from draftline.decoding.model import DeviceStates, Logits, Read, States, are_on_device
from draftline.storage import records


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
        if len({are_on_device(read.states) for read in reads if read.states is not None}) > 1:
            tap = self._main.tap  # A pass takes states of one kind.
            assert tap
            reads = [
                one if one.states is None else one._replace(states=tap.on_host(one.states)) for one in reads
            ]
        logits = np.asarray(super().extend(reads))
        return np.maximum(logits, BANNED, out=logits)  # A head may score only some tokens, and the rest -inf.

    def encode(self, states: States | DeviceStates) -> States | DeviceStates:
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

    def encode(self, states: States | DeviceStates) -> States:
        """Runs EAGLE-3's encoder, which fuses the states of three layers into one."""
        encoded = [self.own_states(0)]
        for start in range(0, len(states), self.chunk_size):
            self._batch.clear()
            self._batch.add_unplaced(rows := np.asarray(states[start : start + self.chunk_size], np.float32))
            self._process(llama_cpp.LLAMA_PROCESS_TYPE_ENCODE)
            encoded.append(self.own_states(len(rows)))
        return np.concatenate(encoded)


class DFlashContext(HeadContext):
    states_as = "alone"

    def __init__(self, weights: Weights, main: Context, **options: Any) -> None:
        super().__init__(weights, main, **options)
        self.mask_token: int = llama_cpp.llama_vocab_mask(llama_cpp.llama_model_get_vocab(weights.handle))
        llama_cpp.llama_set_causal_attn(self.handle, weights.metadata("dflash.attention.causal") == "true")
