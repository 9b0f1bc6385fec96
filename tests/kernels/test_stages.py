"""The stages that a pass is cut into: what they compute, and how many barriers they need."""

import sys
from contextlib import closing
from functools import partial

import numpy as np
import psutil
import pytest

from draftline.backend.context import Context
from draftline.backend.heads import DFlashContext
from draftline.backend.kernels import reference
from draftline.backend.layout import Layout
from draftline.backend.solo import Solo
from draftline.backend.weights import Weights
from draftline.decoding.model import Read
from tests.rigs import architectures, heads, tiny

TOKENS = np.random.default_rng(0).integers(0, 256, 300).tolist()
YARN = {"rope.scaling.type": "yarn", "rope.scaling.factor": 4.0, "rope.scaling.original_context_length": 64}


def logits(path, kernels, threads=2, width=20, layout=Layout()):  # noqa: B008
    with closing(Weights(path, kernels=kernels)) as weights:
        model = Solo(Context(weights, context_size=512, threads=threads, layout=layout))
        model.extend(TOKENS[:280], 0, 0)
        rows = [model.extend(TOKENS[at : at + width], at, width).copy() for at in range(280, 300, width)]
        return np.concatenate(rows), model.context.node_left


@pytest.mark.parametrize(
    ("name", "changed"),
    [
        *((name, {}) for name in (*architectures.NAMES, "gemma2")),
        ("llama", YARN),
        ("qwen2", YARN),
    ],
)
def test_a_model_in_floats_gives_what_llama_cpp_does(kernels, tmp_path, name, changed):
    """Nothing is quantized, so only the cache's F16 and the order of sums set the two apart."""
    path = architectures.write(tmp_path / "m.gguf", name, changed=changed, kind="F32")
    assert 0 < reference.error(logits(path, kernels)[0], logits(path, None)[0]) < 0.01


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3", "gemma3", "qwen3moe"])
def test_sixteen_threads_give_the_bits_of_one(kernels, tmp_path, name):
    path = architectures.write(tmp_path / "m.gguf", name)
    assert np.array_equal(logits(path, kernels, 16, 5)[0], logits(path, kernels, 1)[0])


@pytest.mark.parametrize("types", [("q8_0", "q8_0"), ("q8_0", "f16"), ("f16", "q8_0")])
def test_a_cache_in_q8_0_is_repeatable_and_as_close_as_llama_cpps(kernels, tmp_path, types):
    path, layout = tiny.write_gguf(tmp_path / "m.gguf", kind="F32"), Layout(0, *types)
    (ours, left), (truth, _) = logits(path, kernels, layout=layout), logits(path, None)
    assert left is None
    assert np.array_equal(logits(path, kernels, 3, 1, layout)[0], ours)
    stock, _ = logits(path, None, layout=layout)
    assert np.square(ours - truth).mean() < 1.5 * np.square(stock - truth).mean()


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3"])
@pytest.mark.parametrize(("requests", "tokens"), [(1, 1), (1, 7), (32, 1), (1, 100)])
def test_a_further_layer_adds_six_barriers(kernels, tmp_path, name, requests, tokens):
    """These models are one span wide, so their two norms need no stage. A real model's layer has eight."""

    def barriers(layers):
        path = architectures.write_deep(tmp_path / f"{layers}.gguf", name, layers)
        with closing(Weights(path, kernels=kernels)) as weights:
            model = Context(weights, context_size=512, threads=4)
            slots = [model.open_slot() for _ in range(requests)]
            model.extend([Read(slot, [1], 0, 1, [-1]) for slot in slots])  # Packs the weights.
            reads = [Read(slot, TOKENS[:tokens], 1, 1, range(tokens)) for slot in slots]
            return model.workspace.watch(partial(model.extend, reads), 4).barriers

    assert barriers(5) - barriers(3) == 2 * 6


def test_keys_that_were_stored_without_attention_do_not_each_become_a_segment(kernels, tmp_path):
    """A DFlash head's have no marks of their positions. Segments of one cell would need 60 MB here."""
    main_path, head_path = heads.pair(tmp_path, "DFlash")
    with closing(Weights(main_path, kernels=kernels)) as weights:
        main = Context(weights, context_size=256, threads=1)
        with closing(Weights(head_path, kernels=kernels, with_head=True)) as own:
            head, count = DFlashContext(own, main, context_size=4096, threads=1), 4000
            slot, states = (
                head.open_slot(),
                np.random.default_rng(0).standard_normal((count, 512), np.float32),
            )
            head.extend([Read(slot, [1] * count, 0, 0, range(-1, count - 1), states=states)])
            before = resident_bytes()
            head.extend([Read(slot, [256] * 16, count, 16, range(count - 1, count + 15))])
            assert resident_bytes() - before < 20e6


def resident_bytes():
    return psutil.Process().memory_info().rss


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere a cache is filled with zeros at once")
def test_a_cache_takes_memory_only_as_it_fills(kernels, main_gguf):
    with closing(Weights(main_gguf, kernels=kernels)) as weights:
        before = resident_bytes()
        Solo(Context(weights, context_size=2**18, threads=1)).extend(TOKENS[:5], 0, 1)
        whole = 2**18 * tiny.LAYERS * 2 * tiny.KV_HEADS * tiny.HEAD * 2
        assert resident_bytes() - before < whole / 2
