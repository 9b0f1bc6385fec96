"""How much of each model's weights stays in memory, when not all can.

The rest is read from disk in every pass.
"""

from collections.abc import Mapping, Sequence

from draftline.backend.hook import Streaming
from draftline.placement import memory
from draftline.placement.placing import Placement

_USED = 0.9
"""Of the memory that seems to be left. The system cannot take a copy back, so it must not be too large."""
_LEAST_AHEAD, _MOST_AHEAD = 2**26, 2**30
_DISK_SPEED = 1e9
"""Bytes a second, as a first guess. The planner soon knows better."""
_UNPACKED = 1.5
"""How many times as long the kernels take on weights that are not packed."""
_WIDTHS = (1, 4, 8, 16, 32, 64, 128)


def streaming(one: Placement, everyone: Sequence[Placement], available: int) -> Streaming | None:
    """None if all of it fits. The draft comes first, as it makes many passes for each of the main model's."""
    left = available - memory.RESERVE - sum(each.host_cache for each in everyone)
    left -= sum(each.host_weights for each in everyone if one.is_main and not each.is_main)
    if one.host_weights < left:
        return None
    left = max(int(_USED * left) - one.footprint.working - one.footprint.scores, 0)
    ahead = min(max(left // 4, _LEAST_AHEAD), _MOST_AHEAD)
    # A token reads only a few experts, and nobody knows which beforehand. Those are left to the system.
    layers = [one.footprint.layers[at] for at in one.cpu_layers]
    dense = sum(layer.weights - layer.experts for layer in layers)
    return Streaming(min(max(left - ahead, 0) / max(dense, 1), 1.0), ahead)


def pass_seconds(in_memory: Mapping[int, float], one: Placement, streamed: Streaming) -> dict[int, float]:
    """By width, given what a pass would take in memory. Reading and computing overlap, but not wholly."""
    if len(in_memory) < 2 or any(layer.experts for layer in one.footprint.layers):
        return {}
    disk, widest = (1 - streamed.resident) * one.host_weights / _DISK_SPEED, max(in_memory)
    slowdown = 1 + (_UNPACKED - 1) * (1 - streamed.resident)
    computing = {width: slowdown * max(in_memory[1], in_memory[widest] * width / widest) for width in _WIDTHS}
    return {width: max(disk, own) + 0.1 * min(disk, own) for width, own in computing.items()}
