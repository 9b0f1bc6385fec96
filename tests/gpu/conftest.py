"""These tests need a GPU. Run them on yours with `DRAFTLINE_TESTS_GPU=1 scripts/test tests/gpu`."""

from contextlib import ExitStack, closing
from functools import cache

import numpy as np
import pytest

from draftline.backend import devices
from draftline.backend.context import Context
from draftline.backend.solo import Solo
from draftline.backend.weights import Weights
from draftline.decoding.noise import gumbel
from tests.rigs import architectures

NEAR_TIE, MIXED_NEAR_TIE = 0.1, 0.6
"""The logits of these tiny models have a deviation of 3. Rounding to 8 bits, as the CPU's products and a
quantized cache do, moves them by up to 0.5."""


@pytest.fixture(scope="session", autouse=True)
def gpu():
    found = devices.local_gpus()
    assert found, "llama.cpp sees no GPU: `draftline check` says why"
    return found[0]


@pytest.fixture(scope="session")
def pair_of(tmp_path_factory):
    @cache
    def write(name):
        folder = tmp_path_factory.mktemp(name)
        return {role: architectures.write(folder / f"{role}.gguf", name, noise) for role, noise in _ROLES}

    return write


_ROLES = ("model", 0), ("draft", 0.1)


@pytest.fixture(scope="module")
def assert_plain(gpu):
    """Checks each token of a reply against plain decoding of the reply's own text up to there.

    That runs on a bare context, with none of the padding or the lazy copies that the engine has on a GPU.
    """

    @cache
    def bare(path):
        weights = Weights(path, kernels=None, offload=devices.Offload(((gpu, 99),)))
        return loaded.enter_context(closing(Solo(Context(weights, context_size=1024, threads=1))))

    @cache
    def shortfalls(path, prompt, tokens, temperature, seed):
        model, text, found = bare(path), [*prompt, *tokens], []
        model.truncate(0)
        model.extend(prompt[:-1], 0, 0)
        for at in range(len(prompt), len(text)):
            (logits,) = model.extend(text[at - 1 : at], at - 1, 1)
            scores = logits + temperature * gumbel(seed, at, np.arange(len(logits)))
            found.append(float(scores.max() - scores[text[at]]))
        return found

    def check(path, prompt, tokens, temperature=0, seed=0, near_tie=NEAR_TIE):
        found = shortfalls(path, tuple(prompt), tuple(tokens), temperature, seed)
        assert max(found) < near_tie, f"token {np.argmax(found)} is not plain decoding's, and no near-tie"
        assert np.count_nonzero(found) <= 1 + len(found) / 8

    with ExitStack() as loaded:
        yield check
