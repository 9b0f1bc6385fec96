"""Sharing layers among devices, on made-up sizes."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftline.backend.devices import Device
from draftline.placement import fitting
from draftline.placement.footprint import Footprint, Layer

DENSE = Footprint([*[Layer(90, 0, 10)] * 10, Layer(200, 0, 0)], working=50, scores=30)
MIXTURE = Footprint([*[Layer(90, 80, 10)] * 10, Layer(200, 0, 0)], working=50, scores=30)


def fitted(model, *rooms, kind=None, **asked):
    devices = {Device(f"GPU {at}", room, room, **(kind or {})): room for at, room in enumerate(rooms)}
    offload = fitting.fit(model, devices, **asked)
    return [dict(offload.layers).get(device, 0) for device in devices], offload.cpu_experts


@pytest.mark.parametrize(
    ("rooms", "asked", "counts"),
    [
        ([1280], {}, [11]),
        ([1279], {}, [10]),
        ([279], {}, [0]),
        ([5000, 5000], {}, [6, 5]),
        ([750, 580], {}, [7, 4]),
        ([350, 580], {}, [3, 4]),
        ([5000, 5000], {"split": (3, 1)}, [8, 3]),
        ([5000, 5000], {"split": (1,)}, [11, 0]),
        ([250, 5000], {"split": (1, 1)}, [2, 3]),
        ([100], {"layers": 99}, [11]),
        ([5000], {"layers": 4}, [4]),
        ([5000], {"layers": 0}, [0]),
    ],
)
def test_as_many_layers_as_fit_or_as_were_asked_for(rooms, asked, counts):
    assert fitted(DENSE, *rooms, **asked) == (counts, 0)


@pytest.mark.parametrize(
    ("room", "asked", "expected"),
    [
        (1280, {}, ([11], 0)),
        (1000, {}, ([11], 4)),
        (400, {}, ([7], 10)),
        (1000, {"cpu_experts": 0}, ([8], 0)),
        (5000, {"cpu_experts": 99}, ([11], 10)),
        (1000, {"kind": {"is_integrated": True}}, ([8], 0)),
    ],
)
def test_experts_stay_on_the_cpu_before_whole_layers_do(room, asked, expected):
    assert fitted(MIXTURE, room, **asked) == expected


@given(st.sampled_from([DENSE, MIXTURE]), st.lists(st.integers(-50, 900), min_size=1, max_size=4))
def test_no_device_gets_more_than_its_room_and_more_room_never_holds_less(model, rooms):
    devices = {Device(f"GPU {at}", 0, 0): room for at, room in enumerate(rooms)}
    offload = fitting.fit(model, devices)
    assert all(need <= devices[device] for device, need in fitting.needs(model, offload).items())
    assert fitting.fit(model, {device: room + 100 for device, room in devices.items()}).count >= offload.count
