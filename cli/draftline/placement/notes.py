"""Tells the user where each model's layers are, and warns of what does not fit or has no effect."""

from collections.abc import Sequence

from draftline.backend import gpu_backends
from draftline.backend.devices import Device
from draftline.errors import InputError
from draftline.placement import gpus, memory, unused_gpu
from draftline.placement.placer import Placement, device_needs
from draftline.settings.schema import Settings
from draftline.text.sizes import size


def whereabouts(one: Placement) -> str:
    """Says where a model's layers are. As in --gpu-layers, the output matrix counts as a layer."""
    name, total, offload = one.header.path.name, len(one.footprint.layers), one.offload
    if not offload:
        return f"{name} is on the CPU."
    places = [f"{count} on {device.label}" for device, count in offload.layers]
    places += [f"{len(one.cpu_layers)} on the CPU"] if one.cpu_layers else []
    experts = (
        f", with the experts of the first {offload.cpu_experts} on the CPU" if offload.cpu_experts else ""
    )
    listed = " and ".join(filter(None, [", ".join(places[:-1]), places[-1]]))
    return f"{name} has {total} layers: {listed}{experts}."


def fitted(one: Placement, settings: Settings, devices: Sequence[Device]) -> list[str]:
    """Returns a note on an automatic placement, unless it is the obvious one: all on one local GPU."""
    asked = settings.gpu_layers if one.is_main else settings.gpu_layers_draft
    usable = [device for device in devices if one.is_main or not device.remote]
    is_obvious = not one.computes_on_cpu and len(one.offload.layers) == 1 and not one.offload.links
    if asked is not None or one.header.part or not usable or is_obvious:
        return []
    if not one.offload:
        free = ", ".join(f"{device.label} has {size(device.free)} free" for device in usable)
        return [f"{one.header.path.name} is on the CPU, as no layer of it fits elsewhere: {free}."]
    return [whereabouts(one)]


def on_devices(placements: Sequence[Placement], settings: Settings, devices: Sequence[Device]) -> list[str]:
    """Returns warnings about options that do nothing here, and devices that are asked to hold too much."""
    main, notes = placements[0], []
    if not devices:
        asked = (
            settings.gpu_layers or settings.gpu_layers_draft or settings.tensor_split or settings.n_cpu_moe
        )
        # A build for a GPU that has stopped working must not just get slow.
        is_expected = gpu_backends.load() and settings.gpu_layers != 0
        gpu = gpus.best() if asked or is_expected else None
        if gpu and (asked or unused_gpu.backend_for(gpu)):
            return [unused_gpu.explain(gpu)]
        return ["There is no GPU to use, so everything runs on the CPU."] if asked else []
    if settings.gpu_layers_draft and all(device.remote for device in devices):
        notes.append(
            "--gpu-layers-draft changes nothing, as a draft stays on this machine, which has no GPU."
        )
    if settings.n_cpu_moe and not any(layer.experts for layer in main.footprint.layers):
        notes.append(f"--n-cpu-moe changes nothing, as {main.header.path.name} has no experts.")
    if settings.gpu_layers == 0 and (settings.rpc or settings.tensor_split):
        notes.append(
            "--rpc and --tensor-split change nothing, as --gpu-layers 0 keeps every layer on the CPU."
        )
    notes += [
        f"This needs about {size(need)} of {device.label}, which has {size(device.free)} free: "
        "leave out --gpu-layers to have it fitted."
        for device, need in device_needs(placements).items()
        if need > device.free
    ]
    return notes


def on_memory(placements: Sequence[Placement]) -> list[str]:
    """Returns warnings about main memory and the context's length.

    Raises if the caches do not fit: llama.cpp touches them all.
    """
    main, there, notes = placements[0], memory.total(), []
    weights, caches = sum(one.host_weights for one in placements), sum(one.host_cache for one in placements)
    if caches + memory.RESERVE > there:
        raise InputError(
            f"A context of {main.context:,} tokens needs {size(caches + memory.RESERVE)}, and this machine "
            f"has {size(there)}: lower --ctx-size."
        )
    if weights + caches + memory.RESERVE > there:
        notes.append(
            f"Weights of {size(weights)} and caches of {size(caches)} do not fit in this machine's "
            f"{size(there)}, so each pass will read from disk, which is slow: a smaller quant would help."
        )
    if main.context > (trained := main.header.number("context_length") or main.context):
        notes.append(
            f"--ctx-size {main.context} is more than the {trained} tokens that {main.header.path.name} was "
            "trained for, so its text gets worse beyond that."
        )
    return notes
