"""Estimates what a pair's passes will cost, from this machine's timings and the sizes of the weights."""

from draftline.drafting.cost_model import roofline
from draftline.drafting.planner_state import USUAL_STEP, Priors
from draftline.placement import kernel_choice
from draftline.placement.loading import Loader
from draftline.placement.pair import Pair
from draftline.placement.placer import Placement

_SELF_STEP = 0.65
"""The share of its layers that a model keeps when it drafts for itself is about this."""


def priors_for(pair: Pair, loader: Loader) -> Priors:
    """The timings give only each curve's shape, as two formats may have been timed under different loads."""
    main, *drafts = loader.placer.placements(pair)
    on_gpu = main.offload.has_local_gpu
    if not drafts:
        return Priors(_shape(main, pair, loader), on_gpu=on_gpu)
    step = _step(main, drafts[0])
    if main.offload or drafts[0].offload or loader.streaming(main, pair):
        # Their bytes are read at different speeds, so only a trial can show that the draft is too slow.
        step = min(step, USUAL_STEP)
    return Priors(_shape(main, pair, loader), _shape(drafts[0], pair, loader), step, on_gpu)


def _shape(placement: Placement, pair: Pair, loader: Loader) -> dict[int, float]:
    curve = loader.estimated_seconds(placement, pair)
    return roofline(curve) if curve and loader.choose_kernels(placement)[0] else curve


def _step(main: Placement, draft: Placement) -> float:
    """Returns the draft's share of the bytes that a pass reads. For a tiny model, bytes say nothing."""
    sizes = kernel_choice.pass_bytes(main.header)
    if not kernel_choice.is_worth_timing(sizes) or draft.header.part == "MTP":
        return USUAL_STEP
    if draft.header.part == "self":
        return _SELF_STEP
    return kernel_choice.pass_bytes(draft.header).total() / sizes.total()
