import sys

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftline.decoding.sampler import Sampler, Shortlist
from draftline.drafting.calibration import Calibration
from draftline.drafting.drafters import phrases
from draftline.drafting.drafters.drafter import Node, guesses_from
from draftline.drafting.drafters.phrases import Phrases, Pool
from draftline.drafting.drafters.repeats import Repeats

TEXTS = st.lists(st.integers(0, 2), min_size=1, max_size=40)


def followers_of_the_longest_match(history, text):
    for length in range(len(text), 0, -1):
        ends = range(length, len(history))
        if followers := {history[end] for end in ends if history[end - length : end] == text[-length:]}:
            return followers
    return set()


@given(TEXTS, TEXTS, TEXTS)
def test_repeats_guess_what_followed_the_longest_match(first, more, path):
    repeats, history = Repeats(), first + more
    repeats.follow(first)
    repeats.follow(history)
    node = Node(history, len(history))
    for at, token in enumerate(path):
        guessed = {guess for guess, _ in repeats.guess(node)}
        assert guessed == followers_of_the_longest_match(history, history + path[:at])
        node = node.child(token)


def repeated(text):
    repeats = Repeats()
    repeats.follow(text)
    return repeats.guess(Node(text, len(text)))


def test_a_longer_match_is_surer_and_the_latest_comes_first():
    assert repeated(b"abcdefX abcdef")[0][1] > repeated(b"efX abcdef")[0][1]
    assert [bytes([token]) for token, _ in repeated(b"1aX 2aY 3aZ 4aX 5a")] == [b"X", b"Z", b"Y"]


@pytest.mark.parametrize("alphabet", [1, 2, 50])
def test_the_work_for_a_token_does_not_grow_with_the_context(alphabet):
    def lines_run(length):
        text, repeats, count = (
            np.random.default_rng(0).integers(0, alphabet, length + 500).tolist(),
            Repeats(),
            [0],
        )
        repeats.follow(text[:length])

        def trace(*_):
            count[0] += 1
            return trace

        before = sys.gettrace()
        sys.settrace(trace)
        for end in range(length, len(text)):
            repeats.follow(text[:end])
            repeats.guess(root := Node(text[end - 64 : end], end))
            repeats.guess(root.child(99))
        sys.settrace(before)
        return count[0]

    assert lines_run(30_000) < 1.5 * lines_run(300)


def saying(*tokens):
    return Shortlist(np.array(tokens), -np.arange(len(tokens), dtype=float))


def test_phrases_prefer_a_longer_match_and_the_main_model():
    pool = Phrases(Pool(), Sampler())
    pool.learn(Node(b"wxyz", 4), saying(1, 2), by_main=True)
    pool.learn(Node(b"...z", 4), saying(3), by_main=True)
    pool.learn(Node(b"..yz", 4), saying(4), by_main=False)
    first = {text: pool.guess(Node(text, 9))[0][0] for text in (b"wxyz", b"?yz", b"?z", b"..yz")}
    assert first == {b"wxyz": 1, b"?yz": 1, b"?z": 3, b"..yz": 4}
    assert pool.guess(Node(b"?", 9)) == []


def test_the_pool_drops_its_oldest_phrases(monkeypatch):
    monkeypatch.setattr(phrases, "_POOL_SIZE", 30)
    pool = Phrases(kept := Pool(), Sampler())
    for token in range(100):
        pool.learn(Node([token] * 4, 4), saying(1), by_main=True)
    assert (len(kept), bool(pool.guess(Node([99], 1))), bool(pool.guess(Node([0], 1)))) == (30, True, False)


def test_guesses_use_the_noise_of_their_own_position():
    sampler, scored = Sampler(seed=4, temperature=2), saying(5, 6, 7)
    guessed = [guesses_from(scored, position, sampler)[0][0] for position in range(30)]
    assert guessed == [sampler.draw(scored, position) for position in range(30)]
    assert set(guessed) == {5, 6, 7}


@pytest.mark.parametrize(("sure", "unsure"), [(0.95, 0.6), (0.3, 0.02), (0.5, 0.5)])
def test_calibration_learns_what_a_confidence_is_worth(sure, unsure):
    calibration, rng = Calibration(0, {"a": (0, 0, 1, 1)}), np.random.default_rng(0)
    truths = {0.9: sure, 0.2: unsure}
    for _ in range(40):
        options = [({"a": [(1, own)]}, truths[own]) for own in [*truths] * 8]
        calibration.learn([(each, int(rng.random() < truth)) for each, truth in options])
    for own, truth in truths.items():
        assert calibration.options({"a": [(1, own)]})[0][0] == pytest.approx(truth, abs=0.12)
