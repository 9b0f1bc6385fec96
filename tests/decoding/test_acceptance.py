"""Sampled frequencies against the main model's own over whole replies, and how much each rule keeps."""

import itertools
from collections import Counter

import numpy as np
import pytest

from draftline.commands.terminal.answer import summary
from draftline.decoding.acceptance import Row, exact, lenient, rejection
from draftline.decoding.noise import uniform
from draftline.decoding.sampler import Sampler
from tests.rigs.scripted import PROMPT, Rig, ScriptedModel, by_hand, chaotic, nearly

SIZE, LENGTH, TEMPERATURE, RUNS = 3, 3, 3.0, 3000
LIMIT = 54.05  # Chi-squared with 26 degrees of freedom exceeds this one time in a thousand.


MAIN = chaotic(size=SIZE)


def samplers(runs):
    return [Sampler(seed=seed, temperature=TEMPERATURE) for seed in range(runs)]


def drafted(runs, **options):
    """Returns a reply's tokens for each seed. A fourth token leaves room for a draft of two."""
    draft = ScriptedModel(chaotic(1, SIZE), vocab_size=SIZE, cost=lambda width: 0.01)
    rig = Rig(ScriptedModel(MAIN, vocab_size=SIZE), draft)
    replies = [rig.reply(n=LENGTH + 1, sampler=sampler, **options) for sampler in samplers(runs)]
    assert sum(reply.accepted for reply in replies) > runs / 10
    return [reply.tokens[:LENGTH] for reply in replies]


def chi_squared(replies):
    seen, total = Counter(map(tuple, replies)), 0
    for tokens in itertools.product(range(SIZE), repeat=LENGTH):
        expected = len(replies)
        for at, token in enumerate(tokens):
            weights = np.exp(MAIN([*PROMPT, *tokens[:at]]) / TEMPERATURE)
            expected *= weights[token] / weights.sum()
        total += (seen[tokens] - expected) ** 2 / expected
    return total


# At 0.6, whether a second token is drafted, and so whether the first is dropped, depends on the first.
DROPPING = {"draft_min": 2, "draft_p_min": 0.6}


SHAPES = pytest.mark.parametrize("options", [{}, DROPPING, {"strategy": "auto"}], ids=str)


def test_plain_decoding_samples_the_main_model():
    assert chi_squared([by_hand(MAIN, LENGTH, sampler) for sampler in samplers(RUNS)]) < LIMIT


@SHAPES
def test_exact_gives_the_very_samples_of_plain_decoding(options):
    assert drafted(200, **options) == [by_hand(MAIN, LENGTH, sampler) for sampler in samplers(200)]


@SHAPES
def test_rejection_samples_the_main_model(options):
    assert chi_squared(drafted(RUNS, accept="rejection", **options)) < LIMIT


def also_keeps_the_likeliest(row, sampler):
    return int(np.argmax(row.logits)) if np.argmax(row.logits) in row.guesses else exact(row, sampler)


def draws_afresh_after_a_rejection(row, sampler):
    """Where it should draw from what the draft's distribution left over."""
    token = rejection(row, sampler)
    other = Sampler(seed=sampler.seed + RUNS, temperature=TEMPERATURE)
    return token if token in row.guesses else exact(row, other)


def forgets_a_dropped_proposal(row, sampler):
    other = Sampler(seed=sampler.seed + RUNS, temperature=TEMPERATURE)
    return rejection(row, sampler) if row.guesses else exact(row, other)


@pytest.mark.parametrize(
    ("rule", "options", "runs"),
    [
        (also_keeps_the_likeliest, {}, 1000),
        (draws_afresh_after_a_rejection, {}, 1000),
        (forgets_a_dropped_proposal, DROPPING, RUNS),
        (lenient(0.5), {}, 1000),
    ],
)
def test_a_rule_that_bends_the_distribution_is_caught(rule, options, runs):
    assert chi_squared(drafted(runs, rule=rule, **options)) > LIMIT


@pytest.mark.parametrize(("alpha", "gamma", "expected"), [(0.6, 2, 1.96), (0.8, 5, 3.69), (0.9, 10, 6.86)])
def test_tokens_a_pass_are_those_of_leviathan_et_al(alpha, gamma, expected):
    """The two distributions overlap by alpha."""
    assert (1 - alpha ** (gamma + 1)) / (1 - alpha) == pytest.approx(expected, abs=0.005)
    shares = np.array([alpha / 2, 1 - alpha / 2])
    models = [ScriptedModel(lambda _, own=own: np.log(own), vocab_size=2) for own in (shares, shares[::-1])]
    rig, options = Rig(*models), {"accept": "rejection", "draft_max": gamma, "n": 500}
    kept = []
    for seed in range(4 * gamma):
        list(stream := rig.stream(prompt=[0], sampler=Sampler(seed=seed, temperature=1), **options))
        kept += [one.accepted + 1 for one in stream.tally.passes if one.depth == gamma]
    assert np.mean(kept) == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize("strategy", ["fixed", "auto"])
def test_greedy_rejection_is_exact(strategy):
    reply = Rig(chaotic(), nearly(chaotic())).reply(accept="rejection", strategy=strategy)
    assert (reply.tokens, reply.changed) == (by_hand(chaotic()), False)


def test_rejection_keeps_more_than_exact_and_honours_the_filters():
    sampler, accepted = Sampler(seed=1, temperature=2, top_k=5), {}
    for accept in ("exact", "rejection"):
        reply = Rig(chaotic(), nearly(chaotic()), context_size=4096).reply(
            n=1000, sampler=sampler, accept=accept
        )
        accepted[accept] = reply.accepted
    assert accepted["rejection"] > accepted["exact"]
    for at, token in enumerate(reply.tokens[:300]):
        assert token in np.argsort(-chaotic()([*PROMPT, *reply.tokens[:at]]))[:5]


def test_the_draws_of_rejection_are_not_a_tokens_noise():
    assert len(set(uniform(1, 2, np.arange(-2, 1000)))) == 1002


@pytest.mark.parametrize(
    ("lenience", "temperature", "guesses", "token"),
    [
        (0.5, 0, [1], 1),
        (0.3, 0, [1], 0),
        (0.5, 0, [2], 0),
        (0.9, 0, [2, 1], 1),
        (1, 0, [2], 2),
        (0.5, 0.01, [1], 0),
    ],
)
def test_lenient_keeps_a_guess_that_is_nearly_the_top(lenience, temperature, guesses, token):
    row = Row(np.log([0.5, 0.3, 0.2], dtype=np.float32), [], guesses, None)
    assert lenient(lenience)(row, Sampler(temperature=temperature)) == token


@pytest.mark.parametrize("strategy", ["fixed", "auto"])
def test_lenient_keeps_more_and_says_that_the_text_is_changed(strategy):
    strict, loose = (
        Rig(chaotic(), nearly(chaotic())).reply(n=200, strategy=strategy, **options)
        for options in ({}, {"accept": "lenient", "lenience": 0.9})
    )
    assert loose.rounds < strict.rounds
    assert (loose.tokens != strict.tokens, loose.to_dict()["changed"], strict.changed) == (True, True, False)
    assert ("changed" in summary(loose), "changed" in summary(strict)) == (True, False)
