"""Decide each model's context, the shape of its cache, and which device has which of its layers."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from draftline.backend import devices
from draftline.backend import layout as layouts
from draftline.backend.devices import Device, Offload
from draftline.backend.layout import USUAL_COPIES, WINDOW_SLACK, Layout
from draftline.backend.sequences import SEQUENCES
from draftline.errors import InputError
from draftline.models.header import Header
from draftline.placement import fitting, memory
from draftline.placement.footprint import Footprint, footprint, sliding_window, state_bytes
from draftline.placement.pair import Pair
from draftline.settings.addresses import parse_address
from draftline.settings.schema import Settings

DEFAULT_CONTEXT = 4096
_ROOMY_CONTEXTS = (65536, 32768, 16384, 8192)
"""llama.cpp walks through every cell in each round, even an empty one, so a larger cache would cost time."""

# Concurrent requests share one cache. It has `_CELLS_EACH` cells for each, if that is more than one context,
# and if the caches take at most `_CACHE_SHARE` of the memory that the weights leave.
_CELLS_EACH, _CACHE_SHARE = 256, 0.25
_WINDOWS_EACH = 3
"""If memory allows, each has this many sliding windows, so that it can go back to earlier turns too."""

# This share of a device's memory, up to these bytes, is left for its driver and other programs.
_MARGIN, _MOST_MARGIN = 0.1, 10**9
_SQUEEZE = 0.85
_SIDE_SHARE = 0.15

# A recurrent main model keeps snapshots for drafts of up to this length, in no more than these bytes.
_MOST_SNAPSHOTS, _SNAPSHOT_BYTES = 8, 2**29
_MOST_STATES = 16
"""The most requests that share a recurrent model's passes. With their longest drafts, they fit in one."""
# If it serves several clients, it parks their conversations in this part of the memory that it leaves.
_PARKED_SHARE, _MOST_PARKED = 4, 2**33
_MOST_DEVICES = 15  # ggml's scheduler takes 16 backends, with the CPU.


@dataclass(frozen=True)
class Placement:
    header: Header
    is_main: bool
    context: int
    layout: Layout
    offload: Offload

    @cached_property
    def footprint(self) -> Footprint:
        return footprint(self.header, self.context, self.layout, on_gpu=bool(self.offload))

    @property
    def role(self) -> str:
        return "main" if self.is_main else "draft"

    @property
    def cpu_layers(self) -> range:
        return range(len(self.footprint.layers) - self.offload.count)

    @property
    def computes_on_cpu(self) -> bool:
        return bool(self.cpu_layers or self.offload.cpu_experts)

    @property
    def is_staged(self) -> bool:
        """Whether a GPU reads the CPU's weights too. llama.cpp sends it the mapped ones in each wide pass."""
        return self.computes_on_cpu and self.offload.has_local_gpu

    @property
    def on_devices(self) -> dict[Device, int]:
        """The bytes that the model takes on each device."""
        return fitting.needs(self.footprint, self.offload)

    @property
    def host_weights(self) -> int:
        """The bytes of its weights that are in this machine's main memory."""
        away = (self.footprint.weights_in(layers, self.offload.cpu_experts) for layers in self._off_host)
        return max(self.header.weight_bytes - sum(away), 0)

    @property
    def host_cache(self) -> int:
        whole = self.footprint.cache_in(range(len(self.footprint.layers)))
        copies = USUAL_COPIES * self.layout.sequences * state_bytes(self.header)
        return whole + copies - sum(map(self.footprint.cache_in, self._off_host))

    @property
    def _off_host(self) -> list[range]:
        stretches = fitting.stretches(self.footprint, self.offload)
        return [layers for device, layers in stretches.items() if not device.is_integrated]


class Placer:
    """`batch_size` is how many requests to have room for, and `available` the main memory that is free."""

    def __init__(self, settings: Settings, batch_size: int, available: int) -> None:
        self._settings, self._batch_size, self._available = settings, batch_size, available
        self._shares = {True: 1.0, False: 1.0}
        """The share of the devices' room that a model may use, keyed by `is_main`. `squeeze` lowers it."""
        self.loaded_main: Placement | None = None
        """The main model's placement once it is loaded. A draft then gets the room that it leaves."""
        self._workers: list[Device] = []

    @cached_property
    def devices(self) -> list[Device]:
        """The devices, in llama.cpp's and --tensor-split's order: workers first. This connects to them."""
        for address in self._settings.rpc:
            self._workers += devices.lent_by(*parse_address(address), self._settings.rpc_timeout)
        found = [*self._workers, *devices.local_gpus()]
        if len(found) > _MOST_DEVICES:
            raise InputError(
                f"llama.cpp takes {_MOST_DEVICES} devices, not {len(found)}: give fewer with --rpc."
            )
        if found and len(split := self._settings.tensor_split) > len(found):
            raise InputError(
                f"--tensor-split has {len(split)} numbers: give one for each device, in this order: "
                f"{', '.join(device.label for device in found)}."
            )
        return found

    def leave_workers(self) -> None:
        for device in self._workers:
            assert device.remote
            device.remote.link.cut()

    def placements(self, pair: Pair) -> list[Placement]:
        """Returns the main model's placement, and then the draft's if there is one."""
        alone = self._for_one_request(pair)
        most = self._batch_size
        for requests, each in [(most, _WINDOWS_EACH)] * (most > 1) + [(n, 1) for n in range(most, 1, -1)]:
            found = [one if one is self.loaded_main else self._widened(one, requests, each) for one in alone]
            if self._can_afford(found, alone):
                return found
        return alone

    def squeeze(self, pair: Pair, failed: Placement) -> bool:
        """Puts less of a model on the devices after one ran out of memory. Returns whether it could."""
        if not failed.offload or self._asked_layers(is_main=failed.is_main) is not None:
            return False
        while self.placements(pair)[0 if failed.is_main else 1].offload == failed.offload:
            self._shares[failed.is_main] *= _SQUEEZE
        return True

    def _for_one_request(self, pair: Pair) -> list[Placement]:
        settings, main = self._settings, self.loaded_main
        context = context_for(pair.main, settings.ctx_size)
        rooms = Counter({device: _room_of(device) for device in self.devices})
        rooms.subtract(main.on_devices if main else {})
        drafts = []
        if pair.draft:
            own = min(context_for(pair.draft, settings.ctx_size_draft, context), context)
            # A draft that is part of the main model's file goes wherever that model does.
            drafts.append(self._fitted(pair.draft, own, {} if pair.draft.part else rooms, is_main=False))
            rooms.subtract(drafts[0].on_devices)
        return [main or self._fitted(pair.main, context, rooms, is_main=True), *drafts]

    def _fitted(self, header: Header, context: int, rooms: fitting.Rooms, *, is_main: bool) -> Placement:
        settings, layout = self._settings, Layout()
        if is_main:
            layout = Layout(key_type=settings.cache_type_k, value_type=settings.cache_type_v)
        if is_main and header.is_recurrent:
            snapshots = min(_SNAPSHOT_BYTES // max(state_bytes(header), 1), _MOST_SNAPSHOTS)
            layout = layout._replace(snapshots=snapshots)
        one = self._widened(Placement(header, is_main, context, layout, Offload()), 1)
        if not rooms:
            return one
        model = footprint(header, context, one.layout, on_gpu=True)
        layers = self._asked_layers(is_main=is_main)
        rooms = {device: int(room * self._shares[is_main]) for device, room in rooms.items()}
        split, experts = (settings.tensor_split, settings.n_cpu_moe) if is_main else ((), None)
        if not is_main:  # A draft's many small passes must not wait for a network, nor for a second GPU.
            local = sorted((device for device in rooms if not device.remote), key=rooms.__getitem__)
            rooms = {device: rooms[device] for device in local[-1:]}
        offload = fitting.fit(model, rooms, layers=layers, split=split, cpu_experts=experts)
        return replace(one, offload=offload)

    def _asked_layers(self, *, is_main: bool) -> int | None:
        return self._settings.gpu_layers if is_main else self._settings.gpu_layers_draft

    def _widened(self, one: Placement, requests: int, windows_each: int = 1) -> Placement:
        """Returns `one` with room in its cache for `requests`."""
        cells, windows = requests * min(_CELLS_EACH, one.context), 0
        if one.header.is_recurrent:
            one = replace(one, layout=one.layout._replace(cells=cells, sequences=min(requests, _MOST_STATES)))
            spare = (self._available - memory.RESERVE - one.host_weights - one.host_cache) // _PARKED_SHARE
            spare = max(min(spare, _MOST_PARKED), 0) if one.is_main and self._batch_size > 1 else 0
            return replace(one, layout=one.layout._replace(spare_bytes=spare))
        if window := sliding_window(one.header):
            # There is a window for each request, and one to roll back to: see `backend/windows.py`.
            wanted = requests * windows_each
            windows = min(max(wanted + 1, -(-wanted * (window + WINDOW_SLACK) // window)), SEQUENCES)
            if layouts.window_cells(window, windows, on_gpu=bool(one.offload)) >= max(cells, one.context):
                windows = 0
        slots = requests if windows and windows_each > 1 else 0
        return replace(one, layout=one.layout._replace(cells=cells, windows=windows, slots=slots))

    def _can_afford(self, wide: Sequence[Placement], alone: Sequence[Placement]) -> bool:
        left = self._available - memory.RESERVE - sum(one.host_weights for one in alone)
        before, after = (sum(one.host_cache for one in each) for each in (alone, wide))
        fits_here = after <= max(before, _CACHE_SHARE * left)
        old, new = device_needs(alone), device_needs(wide)
        return fits_here and all(need <= max(old[device], _room_of(device)) for device, need in new.items())


def device_needs(placements: Sequence[Placement]) -> Counter[Device]:
    return sum((Counter(one.on_devices) for one in placements), Counter())


def whole_on_a_gpu(header: Header, context: int, settings: Settings) -> Offload:
    """Places a small model that serves beside the pair, if it leaves most of a GPU's room to that."""
    gpu = max(devices.local_gpus(), key=_room_of, default=None)
    if not gpu or settings.gpu_layers == 0 or settings.tensor_split:
        return Offload()
    model = footprint(header, context, Layout(), on_gpu=True)
    passes = max(context // layouts.widest_pass(on_gpu=True), 1)  # It reads a whole text in one.
    model = replace(model, working=passes * model.working, scores=0)
    fits = model.on_device(range(len(model.layers)), 0) <= _SIDE_SHARE * _room_of(gpu)
    return Offload(((gpu, len(model.layers)),)) if fits else Offload()


def _room_of(device: Device) -> int:
    return max(device.free - int(min(_MARGIN * device.total, _MOST_MARGIN)), 0)


def context_for(header: Header, asked: int | None, default: int = DEFAULT_CONTEXT) -> int:
    trained = header.number("context_length") or default
    return min(default, trained) if asked is None else asked or trained


def roomy_context(settings: Settings, pair: Pair, available: int) -> int | None:
    """Returns a context for agents, or None if only the default fits.

    The full caches may take half of the memory that the weights leave, and no layer leaves a device for them.
    """

    def placed(size: int | None) -> list[Placement]:
        return Placer(replace(settings, ctx_size=size), 1, available).placements(pair)

    if settings.rpc:  # Asking the workers for their memory would take their only connection.
        return None
    usual = placed(None)
    left = available - memory.RESERVE - sum(one.host_weights for one in usual)
    for size in (context_for(pair.main, None, most) for most in _ROOMY_CONTEXTS):
        found = placed(size)
        is_alike = [one.offload for one in found] == [one.offload for one in usual]
        if size > usual[0].context and is_alike and sum(one.host_cache for one in found) <= left / 2:
            return size
    return None
