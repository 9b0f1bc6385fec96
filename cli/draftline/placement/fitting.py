"""Share a model's layers among devices."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise

from draftline.backend.devices import Device, Offload
from draftline.placement.footprint import Footprint

Rooms = Mapping[Device, int]
"""The bytes that may be used of each device, in the order that layers go to them."""


def fit(
    model: Footprint,
    rooms: Rooms,
    *,
    layers: int | None = None,
    split: Sequence[float] = (),
    cpu_experts: int | None = None,
) -> Offload:
    """Offloads as many layers as fit. `layers`, `split` and `cpu_experts` are obeyed even if they do not.

    A mixture's experts are the first to stay on the CPU, as a token reads only a few of them.
    """
    if not rooms:
        return Offload()
    total = len(model.layers)
    with_experts = max((at + 1 for at, layer in enumerate(model.layers) if layer.experts), default=0)
    if layers is not None or cpu_experts is not None:
        choices = [min(cpu_experts or 0, with_experts)]
    elif any(device.remote or device.is_integrated for device in rooms):
        choices = [0]  # Experts on the CPU would cost a round trip for each layer, or free no memory.
    else:
        choices = list(range(with_experts + 1))
    tries = [(total, kept) for kept in choices] + [(count, choices[-1]) for count in range(total - 1, 0, -1)]
    if layers is not None:
        tries = [(min(layers, total), choices[0])]

    for count, kept in tries:
        for counts in _shares(model, rooms, count, split, kept):
            offload = _offload(rooms, counts, kept)
            if all(need <= rooms[device] for device, need in needs(model, offload).items()):
                return offload
    if layers is None:
        return Offload()
    return _offload(rooms, next(_shares(model, rooms, count, split, kept)), kept)


def stretches(model: Footprint, offload: Offload) -> dict[Device, range]:
    """The layers of each device."""
    edges = accumulate((count for _, count in offload.layers), initial=len(model.layers) - offload.count)
    return {device: range(*pair) for (device, _), pair in zip(offload.layers, pairwise(edges), strict=True)}


def needs(model: Footprint, offload: Offload) -> dict[Device, int]:
    return {
        device: model.on_device(layers, offload.cpu_experts)
        for device, layers in stretches(model, offload).items()
    }


def _offload(rooms: Rooms, counts: Sequence[int], cpu_experts: int) -> Offload:
    layers = tuple((device, count) for device, count in zip(rooms, counts, strict=True) if count)
    return Offload(layers, cpu_experts if layers else 0)


def _shares(
    model: Footprint, rooms: Rooms, count: int, split: Sequence[float], cpu_experts: int
) -> Iterator[list[int]]:
    """Yields ways to split the last `count` layers: in proportion, then by filling one device at a time."""
    weights = (
        [*split, *[0] * (len(rooms) - len(split))] if split else [max(room, 1) for room in rooms.values()]
    )
    edges = [round(count * reached / sum(weights)) for reached in accumulate(weights, initial=0)]
    yield [end - start for start, end in pairwise(edges)]
    if split or len(rooms) == 1:
        return
    end, first = len(model.layers), len(model.layers) - count
    filled: list[int] = []
    for room in reversed([*rooms.values()]):
        start = end
        while start > first and model.on_device(range(start - 1, end), cpu_experts) <= room:
            start -= 1
        filled.insert(0, end - start)
        end = start
    if end == first:
        yield filled
