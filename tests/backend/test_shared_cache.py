"""Texts that share one cache, with holes in it, must have the bits that each has alone."""

import numpy as np
import pytest

from draftline.backend.context import Context
from draftline.backend.layout import Layout
from draftline.backend.solo import Solo
from tests.rigs import architectures
from tests.rigs.slots import Text, cache_of


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("name", ["llama", "gemma2", "gemma3"])
def test_texts_that_come_and_go_in_one_cache_have_their_own_bits(kernels, tmp_path, name, seed):
    """Each round, texts read some tokens and a small tree, or leave holes, or start as a copy."""
    path, rng = architectures.write(tmp_path / "m.gguf", name), np.random.default_rng(seed)
    cache, alone = (
        cache_of(path, kernels, 400, layout=Layout(1024)),
        Text(cache_of(path, kernels, 400, threads=1)),
    )
    texts = {}
    for _ in range(60):
        if len(texts) == 5 or (texts and rng.random() < 0.2):
            cache.release(slot := [*texts][rng.integers(len(texts))], texts.pop(slot))
            if rng.random() < 0.7:
                cache.forget()
        start = next(iter(texts.values()))[: rng.integers(120)] if texts else []
        history = [*start, *rng.integers(0, 256, rng.integers(1, 40)).tolist()]
        texts[cache.acquire(history[:-1])] = history

        trees = {
            slot: rng.permutation(256)[: rng.choice([0, 0, 3])].tolist()
            for slot in texts
            if rng.random() < 0.8
        }
        parents = [0, 0, 2]
        readings = [slot.scoring(texts[slot], 1, tree, parents[: len(tree)]) for slot, tree in trees.items()]
        for (slot, tree), rows in zip(trees.items(), cache.run(readings), strict=True):
            for row, below in zip(rows, [[], tree[:1], tree[1:2], tree[1:]], strict=False):
                assert np.array_equal(row, alone.score(texts[slot] + below, 1)[0])
            texts[slot] += [*tree[1 : rng.integers(4)], int(rng.integers(256))]
    assert cache.model.node_left is None


def test_two_contexts_share_one_models_weights(kernels, main_gguf):
    first = Solo.load(main_gguf, context_size=256, threads=2, kernels=kernels)
    second = Solo(Context(first.context.weights, context_size=256, threads=1))
    second.extend([9, 9, 9], 0, 1)
    expected = first.extend([1, 2, 3], 0, 3).copy()
    second.truncate(0)
    assert np.array_equal(second.extend([1, 2, 3], 0, 3), expected)
