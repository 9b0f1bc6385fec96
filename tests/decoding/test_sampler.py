import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftline.decoding.noise import gumbel
from draftline.decoding.sampler import Sampler, likeliest

LOGITS = np.log([0.1, 0.4, 0.02, 0.3, 0.18]).astype(np.float32)


@pytest.mark.parametrize(
    ("options", "possible"),
    [
        ({}, {0, 1, 2, 3, 4}),
        ({"top_k": 2}, {1, 3}),
        ({"top_k": 99}, {0, 1, 2, 3, 4}),
        ({"top_p": 0.75}, {1, 3, 4}),
        ({"top_p": 0}, {1}),
        ({"min_p": 0.2}, {0, 1, 3, 4}),
        ({"min_p": 1}, {1}),
        ({"top_k": 3, "top_p": 0.75}, {1, 3}),  # Top-p is a share of what top-k left.
    ],
)
def test_filters_apply_before_the_temperature(options, possible):
    assert {Sampler(seed=seed, temperature=50, **options).pick(LOGITS, []) for seed in range(200)} == possible


@pytest.mark.parametrize(
    ("options", "logits", "history", "picked"),
    [
        ({"repeat_penalty": 2}, [4, 2.1], [0], 1),
        ({"repeat_penalty": 2}, [4, 1.9], [0, 0], 0),
        ({"repeat_penalty": 2}, [-1, -1.9], [0], 1),
        ({"presence_penalty": 1}, [4, 2.5], [0, 0], 0),
        ({"presence_penalty": 1}, [4, 3.5], [0, 0], 1),
        ({"frequency_penalty": 1}, [4, 2.5], [0, 0], 1),
        ({"presence_penalty": 9}, [4, 3, 0], [0] + [2] * 63, 1),
        ({"presence_penalty": 9}, [4, 3, 0], [0] + [2] * 64, 0),
    ],
)
def test_penalties(options, logits, history, picked):
    row = np.array(logits, np.float32)
    assert Sampler(**options).pick(row, history) == picked
    assert row.tolist() == pytest.approx(logits)


def test_a_tiny_temperature_is_greedy():
    assert Sampler(temperature=1e-320).pick(LOGITS, []) == 1


@given(st.integers(1, 5000), st.integers(1, 1100), st.integers(0, 99))
def test_likeliest_is_a_stable_sort(size, count, seed):
    logits = np.random.default_rng(seed).integers(0, 300, size).astype(np.float32)
    assert likeliest(logits, count).tolist() == sorted(range(size), key=lambda i: -logits[i])[:count]


def test_noise_depends_only_on_its_key():
    everything = gumbel(5, 9, np.arange(100_000))
    assert gumbel(5, 9, np.array([70, 3])).tolist() == everything[[70, 3]].tolist()
    assert (everything.mean(), everything.var()) == pytest.approx((np.euler_gamma, np.pi**2 / 6), rel=0.03)
    for other in (gumbel(6, 9, np.arange(100_000)), gumbel(5, 10, np.arange(100_000))):
        assert abs(np.corrcoef(everything, other)[0, 1]) < 0.02


def test_a_stored_seed_keeps_its_noise():
    assert gumbel(2**64 - 1, 17, np.array([0, 50_000])).tolist() == pytest.approx([1.59131337, 0.78110037])
