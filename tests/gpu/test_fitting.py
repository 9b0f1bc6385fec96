"""Fitting to a real backend's memory, of which these tests pretend that less is free."""

import re
from dataclasses import replace

import pytest

from draftline import Engine
from draftline.backend import devices, weights
from draftline.placement import memory
from tests.rigs import architectures


@pytest.fixture
def leave_free(gpu, monkeypatch):
    return lambda size: monkeypatch.setattr(
        devices, "local_gpus", lambda: [replace(gpu, free=size, total=size)]
    )


@pytest.mark.parametrize(
    ("megabytes", "layers"), [(400, [9]), (85, range(6, 9)), (60, range(1, 5)), (10, [0])]
)
def test_as_many_layers_go_as_fit_and_llama_cpp_takes_no_more(
    tmp_path, leave_free, kernels, assert_plain, capfd, megabytes, layers
):
    model = architectures.write_deep(tmp_path / "deep.gguf", "llama", 8)
    leave_free(megabytes * 10**6)
    with Engine(model=model, ctx_size=8192, verbose=True) as engine:
        log, reply = capfd.readouterr().err, engine.generate("Hi", temperature=0, max_tokens=6)
        assert engine._pair.main.weights.offload.count in layers
        taken = re.findall(r"(?m)^\w+: +(?!CPU|\w+_Host)\w+ +\w+ buffer size = +([\d.]+) MiB", log)
        assert sum(map(float, taken)) * 2**20 <= engine._pair.device_bytes <= megabytes * 10**6
        assert bool(taken) == bool(engine._pair.device_bytes)
        assert_plain(model, engine.tokenize("Hi"), reply.tokens)


def test_weights_that_the_gpu_reads_too_are_packed_only_if_both_copies_fit(main_gguf, kernels, monkeypatch):
    def spied(kernels, most_bytes, streaming):
        rooms.append(most_bytes)
        return packed(kernels, most_bytes, streaming)

    def counted_bytes():
        with Engine(model=main_gguf, gpu_layers=1) as engine:
            assert engine.generate("Hi", max_tokens=3).kernels
            return engine._pair.host_bytes

    rooms, packed = [], weights.PackedWeights
    monkeypatch.setattr(weights, "PackedWeights", spied)
    both = counted_bytes()
    monkeypatch.setattr(memory, "available", lambda: both + memory.RESERVE + memory.margin() - 1)
    assert both - counted_bytes() == pytest.approx(main_gguf.stat().st_size, rel=0.1)
    assert [room > 0 for room in rooms] == [True, False]
