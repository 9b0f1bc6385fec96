"""Builds the drafter for a pair's draft file: a small model, one with another vocabulary, or a head."""

from collections.abc import Sequence

from draftline.backend.context import Context
from draftline.backend.gpu_context import GpuContext
from draftline.backend.heads import AssistantContext, DFlashContext, HeadContext
from draftline.backend.tap import Tap
from draftline.decoding.kv_cache import KvCache
from draftline.decoding.slot import Reading
from draftline.drafting.drafters.assistant import AssistantModel
from draftline.drafting.drafters.block_head import BlockModel
from draftline.drafting.drafters.draft_model import DraftModel
from draftline.drafting.drafters.head import HeadModel
from draftline.drafting.drafters.hidden_states import HiddenStates
from draftline.drafting.drafters.likely_tokens import LikelyTokens
from draftline.drafting.drafters.translated import TranslatedModel
from draftline.models import heads, vocabularies
from draftline.placement.pair import Pair
from draftline.text.translation import Translation


def model_drafter(pair: Pair, main: KvCache, draft: KvCache) -> DraftModel:
    """Call this only between two passes, because for a head it makes the main model output hidden states."""
    large, small = main.model, draft.model
    assert pair.draft
    assert isinstance(large, Context)
    assert isinstance(small, Context)
    is_foreign = not vocabularies.are_alike(pair.main, pair.draft)
    vocabulary = (small if is_foreign else large).weights.vocabulary
    likely = LikelyTokens(small.vocab_size, vocabulary.basic_tokens(), small.limit_outputs)
    if is_foreign:
        return TranslatedModel(
            draft, large.vocab_size, likely, Translation(large.weights.vocabulary, vocabulary)
        )
    if not isinstance(small, HeadContext):
        return DraftModel(draft, large.vocab_size, likely)

    tap = large.tap = Tap(large.handle, heads.target_layers(pair.draft), only_scored=pair.head == "assistant")
    if pair.head == "MTP" and isinstance(large, GpuContext):
        tap.leave_on_device(small.handle)
    states = HiddenStates(tap.width, tap.on_host)

    def keep_states(readings: Sequence[Reading]) -> None:
        for reading in readings:
            states.add(reading, tap.of(reading.slot.number))

    main.before_pass, main.after_pass = states.save_unread, keep_states
    if isinstance(small, AssistantContext):
        return AssistantModel(draft, likely, small, main, states)
    if isinstance(small, DFlashContext):
        size = heads.block_size(pair.draft)
        return BlockModel(
            draft, large.vocab_size, likely, small, states, block_size=size, mask_token=small.mask_token
        )
    return HeadModel(draft, large.vocab_size, likely, small, states)
