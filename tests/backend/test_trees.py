"""Trees in llama.cpp's cache, where a mistake gives wrong logits and no error."""

import itertools

import numpy as np
import pytest

from tests.rigs import tiny
from tests.rigs.slots import Text, cache_of


def rounds(path, kernels, seed, sizes):
    """Grows random trees in random steps, and goes on down one path of each. Yields each row and its twin."""
    rng = np.random.default_rng(seed)
    model, linear = Text(cache_of(path, kernels)), Text(cache_of(path, kernels, threads=1))
    history = rng.integers(0, 256, 600).tolist()
    for size in sizes:
        bushiness = rng.choice([2, 8, 256])
        parents = [int(rng.integers(max(row - bushiness, 0), row + 1)) for row in range(size)]
        tokens, paths = rng.permutation(256)[:size].tolist(), [[]]
        for parent, token in zip(parents, tokens, strict=True):
            paths.append([*paths[parent], token])
        cuts = [*sorted({*rng.integers(0, size + 1, 2).tolist(), size})]
        rows = [model.score(history, 1, tokens[: cuts[0]], parents[: cuts[0]]).copy()]
        rows += [model.grow(tokens[a:b], parents[a:b]).copy() for a, b in itertools.pairwise(cuts)]
        for row, below in zip(np.concatenate(rows), paths, strict=True):
            yield row, linear.score(history + below, 1)[0]
        history += paths[rng.integers(len(paths))][:20]
        assert model.rewind(history) == len(history)
        if rng.random() < 0.2:
            del history[-int(rng.integers(1, 30)) :]
        history.append(int(rng.integers(256)))


@pytest.mark.parametrize("seed", range(6))
def test_every_node_of_random_trees_has_the_bits_of_a_linear_decode(kernels, main_gguf, seed):
    sizes = [5, 0, 12, 1, 40, 3, 255, 9, 9, 2, 30, 16, 4, 7]
    same = [np.array_equal(*rows) for rows in rounds(main_gguf, kernels, seed, sizes)]
    assert same == [True] * (sum(sizes) + len(sizes))


def test_on_stock_kernels_they_differ_only_by_rounding(tmp_path):
    path = tiny.write_gguf(tmp_path / "m.gguf", kind="F16")
    assert all(np.allclose(*rows, atol=0.1) for rows in rounds(path, None, 0, [5, 12, 40, 3, 9]))


def test_the_bushiest_tree_fits(kernels, main_gguf):
    model = Text(cache_of(main_gguf, kernels, 258))
    last = model.score([1, 2, 3], 1, range(255), [0] * 255)[-1].copy()
    assert model.rewind([1, 2, 3, 254]) == 4
    model.rewind([])
    assert np.array_equal(last, model.score([1, 2, 3, 254], 1)[0])
