"""Plans how much of a model stays in memory when not all can. The rest is read from disk in every pass."""

from collections.abc import Mapping, Sequence

from draftline.backend.kernels.native import Streaming
from draftline.placement import memory
from draftline.placement.placer import Placement

_USED = 0.9
"""The share of the free memory to use. The system cannot reclaim packed weights, so a margin is left."""
_LEAST_AHEAD, _MOST_AHEAD = 2**26, 2**30
_DISK_SPEED = 1e9
"""A first guess at the disk's bytes a second. The planner soon measures the real cost."""
_UNPACKED = 1.5
"""How many times as long the kernels take on weights that are not packed."""
_WIDTHS = (1, 4, 8, 16, 32, 64, 128)


def plan(one: Placement, everyone: Sequence[Placement], available: int) -> Streaming | None:
    """Returns how to stream `one`, or None if it fits. The draft gets memory first: it makes more passes."""
    left = available - memory.RESERVE - sum(each.host_cache for each in everyone)
    left -= sum(each.host_weights for each in everyone if one.is_main and not each.is_main)
    if one.host_weights < left:
        return None
    left = max(int(_USED * left) - one.footprint.working - one.footprint.scores, 0)
    ahead = min(max(left // 4, _LEAST_AHEAD), _MOST_AHEAD)
    # A token reads only a few experts, and which is not known beforehand, so the system pages those.
    layers = [one.footprint.layers[at] for at in one.cpu_layers]
    dense = sum(layer.weights - layer.experts for layer in layers)
    return Streaming(min(max(left - ahead, 0) / max(dense, 1), 1.0), ahead)


def pass_seconds(in_memory: Mapping[int, float], one: Placement, streamed: Streaming) -> dict[int, float]:
    """Estimates a streamed pass's seconds by width. Reading and computing overlap, but not wholly."""
    if len(in_memory) < 2 or any(layer.experts for layer in one.footprint.layers):
        return {}
    disk, widest = (1 - streamed.resident) * one.host_weights / _DISK_SPEED, max(in_memory)
    slowdown = 1 + (_UNPACKED - 1) * (1 - streamed.resident)
    computing = {width: slowdown * max(in_memory[1], in_memory[widest] * width / widest) for width in _WIDTHS}
    return {width: max(disk, own) + 0.1 * min(disk, own) for width, own in computing.items()}
