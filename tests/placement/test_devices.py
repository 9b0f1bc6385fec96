"""Models on devices. A worker on loopback stands in for a GPU, and can be put into ggml's registry as one."""

import re
from contextlib import ExitStack, closing
from functools import cache

import numpy as np
import pytest

from draftline import Engine, InputError, RunError
from draftline.backend import devices, library
from draftline.backend.devices import Offload
from draftline.decoding import scheduler
from draftline.decoding.slot import shared_length
from draftline.models.header import read_model
from draftline.placement import fitting
from draftline.placement.pair import Pair
from draftline.placement.placer import Placer
from draftline.settings.resolve import resolve
from lab.loopback_workers import LoopbackWorker
from tests.rigs import architectures, metal, process, tiny
from tests.rigs.clocks import flat_clock
from tests.rigs.in_process import draftline, json_of
from tests.rigs.process import assert_refused
from tests.rigs.slots import Text, cache_of

ASKED = {"temperature": 0, "max_tokens": 40}
PROMPT = "A prompt that is long enough to be read in a wide pass."
LARGE = 2**16
"""At this context a layer's cache takes 34 MB, and a pass 275."""


@pytest.fixture(scope="module")
def exact_gguf(tmp_path_factory):
    """In floats, our kernels and llama.cpp's agree closely enough to compare their tokens."""
    return tiny.write_gguf(tmp_path_factory.mktemp("exact") / "m.gguf", kind="F32")


@pytest.fixture(scope="module")
def worker_of():
    """Returns a worker that lends so many gigabytes. Tests that ask for the same size share it."""
    with ExitStack() as running:

        def start(gigabytes):
            started = LoopbackWorker("-t", 1, "--kernels", "off", "--memory", gigabytes)
            return running.enter_context(closing(started))

        yield cache(start)


@pytest.fixture
def as_gpu():
    def register(worker):
        (device,) = devices.lent_by("127.0.0.1", worker.port, 30)
        registry = library.call("backend_rpc_add_server", device.remote.link.endpoint.encode())
        library.call("backend_register", registry)
        undo.callback(unregister, device, registry)

    def unregister(device, registry):
        """ggml takes the device for one of the RPC backend itself."""
        for name, backend in [
            ("unload", registry),
            ("unload", rpc := devices._backend_of(device.handle)),
            ("register", rpc),
        ]:
            library.call(f"backend_{name}", backend)

    with ExitStack() as undo:
        yield register


def offloads(engine):
    return [(one.weights.offload.count, one.weights.offload.cpu_experts) for one in engine._pair._contexts]


def test_a_build_with_rpc_and_no_gpu_is_a_cpu_build(engine):
    devices.require_rpc()
    reply = engine.generate("Hi", **ASKED)
    assert (devices.local_gpus(), reply.kernels, reply.repeatable) == ([], True, True)


@pytest.mark.parametrize(("layers", "workers"), [(None, 1), (None, 2), (1, 1), (2, 1), (2, 2)])
def test_whole_and_partial_offload_give_the_cpus_text(
    kernels, exact_gguf, draft_gguf, worker, worker_of, layers, workers
):
    with Engine(model=exact_gguf, threads=1) as on_cpu:
        expected = on_cpu.generate(PROMPT, **ASKED).tokens
    rpc = [worker.address] if workers == 1 else [worker_of(size).address for size in (0.9, 0.73)]
    with Engine(model=exact_gguf, draft=draft_gguf, rpc=rpc, gpu_layers=layers, threads=1) as engine:
        assert (offloads(engine), len(engine._pair.main.weights.offload.layers)) == (
            [(layers or 3, 0), (0, 0)],
            workers,
        )
        flat_clock(engine)
        for options in ({"strategy": "off"}, {"draft_max": 5}, {"strategy": "auto", "draft_max": 30}):
            # Drafts from the earlier answers would all be right, and nothing would be taken back.
            reply = engine.generate(PROMPT, **ASKED, **options, share_drafts=False)
            assert (reply.tokens, reply.kernels, reply.repeatable) == (expected, bool(layers), False)
        assert reply.drafted > reply.accepted > 10


@pytest.fixture(scope="module")
def trees(kernels, exact_gguf):
    """For each round: the history, a tree's tokens and parents, and the logits of each path read alone."""
    linear, rng = Text(cache_of(exact_gguf, kernels, threads=1)), np.random.default_rng(0)
    history, rounds = rng.integers(0, 256, 300).tolist(), []
    for size in (5, 40, 0, 200, 9, 9):
        parents = [int(rng.integers(row + 1)) for row in range(size)]
        tokens, paths = rng.permutation(256)[:size].tolist(), [[]]
        for parent, token in zip(parents, tokens, strict=True):
            paths.append([*paths[parent], token])
        rounds.append((history, tokens, parents, [linear.score(history + below, 1)[0] for below in paths]))
        history = [*(history + paths[-1])[: -int(rng.choice([1, 1, 20]))], 7]
    return rounds


@pytest.mark.parametrize("counts", [(3,), (2,), (1, 1), (1, 2)])
def test_trees_and_going_back_across_devices(kernels, exact_gguf, worker, trees, counts):
    lent = [devices.lent_by("127.0.0.1", worker.port, 30)[0] for _ in counts]
    offload = Offload(tuple(zip(lent, counts, strict=True)))
    model = Text(cache_of(exact_gguf, kernels, threads=1, offload=offload))
    for history, tokens, parents, expected in trees:
        for row, alone in zip(model.score(history, 1, tokens, parents), expected, strict=True):
            assert np.allclose(row, alone, atol=0.1)
    assert (model.cache.model.workspace.nodes_taken > 0) == (sum(counts) < 3)


@pytest.mark.parametrize("name", ["gemma3", "lfm2", "qwen3moe"])
def test_other_architectures_go_back_on_a_device(kernels, tmp_path, worker, draft_gguf, name):
    path, asked = architectures.write(tmp_path / "m.gguf", name), {"logprobs": 0, **ASKED}
    with Engine(model=path, draft=draft_gguf, rpc=worker.address, ctx_size=2048) as engine:
        plain, drafted = (engine.generate(PROMPT * 25, **asked, draft_max=most) for most in (0, 4))
    assert drafted.drafted > drafted.accepted
    # Rounding may flip a near-tie, after which the texts part.
    same = shared_length(plain.tokens, drafted.tokens)
    ours, theirs = ([one["logprob"] for one in reply.logprobs[: same + 1]] for reply in (plain, drafted))
    assert same >= 4
    assert ours == pytest.approx(theirs, abs=0.2)


@pytest.mark.parametrize(
    ("gigabytes", "expected"), [(0.9, [3, 3]), (0.73, [2, 3]), (0.5, [0, 3]), (0.36, [0, 2]), (0.02, [0, 0])]
)
def test_both_models_are_fitted_to_a_gpu_the_draft_first(
    kernels, main_gguf, draft_gguf, worker_of, as_gpu, notes, gigabytes, expected
):
    as_gpu(worker_of(gigabytes))
    with Engine(
        model=main_gguf, draft=draft_gguf, ctx_size=LARGE, ctx_size_draft=LARGE, reporter=notes
    ) as engine:
        reply = engine.generate("Hi", **ASKED, draft_max=2)
        assert ([count for count, _ in offloads(engine)], reply.kernels) == (expected, expected[0] < 3)
    said = " ".join(notes.all)
    assert ("main.gguf has 3 layers: 2 on RPC" in said, "main.gguf is on the CPU" in said) == (
        expected[0] == 2,
        not expected[0],
    )


def test_a_draft_that_is_loaded_later_takes_what_the_main_model_has_left(
    kernels, main_gguf, draft_gguf, worker_of, as_gpu
):
    as_gpu(worker_of(0.5))
    with Engine(
        model=main_gguf, draft=draft_gguf, ctx_size=LARGE, ctx_size_draft=LARGE, strategy="off"
    ) as engine:
        assert engine.generate("Hi", **ASKED, draft_max=2).drafted
        assert offloads(engine) == [(3, 0), (0, 0)]


def test_a_device_that_has_less_than_it_said_is_fitted_again(kernels, main_gguf, worker_of, monkeypatch):
    small = worker_of(0.02)
    with pytest.raises(RunError, match=rf"on the worker {small.address}|cannot fit.*lower"):
        Engine(model=main_gguf, rpc=small.address, ctx_size=LARGE, gpu_layers=3)
    needs = fitting.needs
    monkeypatch.setattr(
        fitting, "needs", lambda *a: {device: need // 40 for device, need in needs(*a).items()}
    )
    with Engine(model=main_gguf, rpc=small.address, ctx_size=LARGE) as engine:
        assert offloads(engine)[0][0] < 3
        assert engine.generate("Hi", **ASKED).generated_tokens == 40


def test_experts_on_the_cpu_run_on_our_kernels(kernels, tmp_path, worker):
    path = architectures.write(tmp_path / "m.gguf", "qwen3moe")
    taken, first = [], []
    for kept in (0, 1, 9):
        with Engine(model=path, rpc=worker.address, n_cpu_moe=kept) as engine:
            first.append(
                engine.generate("Hi", temperature=0, max_tokens=1, logprobs=0).logprobs[0]["logprob"]
            )
            taken.append((workspace := engine._pair.main.workspace) and workspace.nodes_taken)
    # A layer's experts are three products and a gate.
    assert (taken, first) == ([None, 4, 8], pytest.approx([first[0]] * 3, abs=0.1))


@pytest.mark.parametrize("name", ["llama", "qwen3moe", "gemma3"])
def test_the_estimate_covers_what_is_allocated_on_a_device(kernels, tmp_path, worker, name):
    options = {
        "model": architectures.write(tmp_path / "m.gguf", name),
        "rpc": worker.address,
        "ctx_size": 8192,
    }
    (placement,) = Placer(resolve(None, options), 1, 2**40).placements(Pair(read_model(options["model"])))
    log = process.draftline(
        "run", "Hi", "-n", 1, "-v", *(f"--{k.replace('_', '-')}={v}" for k, v in options.items())
    ).stderr
    allocated = sum(map(float, re.findall(r"RPC0\[.*\] +\w+ buffer size = +([\d.]+)", log))) * 2**20
    assert allocated < sum(placement.on_devices.values()) < 3 * allocated


def test_a_context_on_metal_would_not_reserve_a_cache_for_each_sequence(
    main_gguf, worker, monkeypatch, capfd
):
    def reserved():
        Engine(model=main_gguf, rpc=worker.address, ctx_size=2048, verbose=True).close()
        return float(re.search(r"RPC0.* compute buffer size = +([\d.]+)", capfd.readouterr().err)[1])

    metal.size_attention_as_it_does(monkeypatch)
    monkeypatch.setattr(library._log, "echo", False)  # So that it is put back.
    now = reserved()
    metal.reserve_as_on_a_cpu(monkeypatch)
    of_each_sequence = 2048 * tiny.KV_HEADS * tiny.HEAD * 4 / 2**20
    assert (now < 16, reserved() > 256 * of_each_sequence) == (True, True)


def test_check_shows_each_devices_memory(kernels, main_gguf, worker, worker_of):
    small = worker_of(0.36)
    found = json_of(
        "check", "-m", main_gguf, "--rpc", f"{worker.address},{small.address}", "-ts", "1,1", "-ngl", 2
    )
    reasons = {one["name"]: one["reason"] for one in found["checks"]}
    assert (
        f"1 on the worker {worker.address}, 1 on the worker {small.address} and 1 on the CPU"
        in reasons["device"]
    )
    assert re.search(
        rf"{small.address}, [\d.]+ MB will be used; 360.0 MB of 360.0 MB is free", reasons["device"]
    )
    assert "on the CPU runs on draftline's" in reasons["kernels"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"n_cpu_moe": 1}, "has no experts"),
        ({"gpu_layers": 0}, "--rpc and --tensor-split change nothing"),
        ({"gpu_layers_draft": 1}, "a draft stays on this machine"),
        ({"rpc": "none", "tensor_split": "1"}, "no GPU"),
    ],
)
def test_an_option_that_does_nothing_is_noted(kernels, main_gguf, worker, notes, options, words):
    Engine(model=main_gguf, reporter=notes, **{"rpc": worker.address, **options}).close()
    assert sum(words in note for note in notes.all) == 1


def test_options_that_cannot_be_met(main_gguf, worker):
    assert_refused(
        draftline("run", "Hi", "-m", main_gguf, "--rpc", worker.address, "-ts", "1,2"),
        "2 numbers",
        worker.address,
    )
    with pytest.raises(InputError, match=r"no layer of main\.gguf is on the CPU"):
        Engine(model=main_gguf, rpc=worker.address, kernels="on")


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"rpc": ["a:1, b", "[::1]:2", "a:1"]}, ("a:1", "b:50052", "[::1]:2")),
        ({"tensor_split": "3/1"}, (3, 1)),
        ({"tensor_split": [0.5, 0]}, (0.5, 0)),
        *(({"rpc": bad}, None) for bad in ("a:0", "a:65536", "http://a:1", ":1", 5, True)),
        *(({"tensor_split": bad}, None) for bad in ("0,0", "1,-1,5", "nan", "1e400", "a", [True])),
    ],
)
def test_lists_as_people_write_them(options, expected):
    if expected:
        assert getattr(resolve(None, options), *options) == expected
    else:
        with pytest.raises(InputError, match=r"must be .* such as"):
            resolve(None, options)


def test_the_prompt_cache_serves_a_gpu_but_not_a_worker(kernels, main_gguf, worker, as_gpu, monkeypatch):
    def cached_the_second_time(**options):
        for _ in range(2):
            with Engine(model=main_gguf, **options) as engine:
                replies.append(engine.generate(PROMPT * 20, **ASKED))
        return replies[-1].cached_tokens

    monkeypatch.setattr(scheduler, "_SLOW_SECONDS", 0)
    replies = []
    assert cached_the_second_time(rpc=worker.address) == 0
    as_gpu(worker)
    assert cached_the_second_time() > 1000
    assert replies[-1].tokens[:5] == replies[-2].tokens[:5]
