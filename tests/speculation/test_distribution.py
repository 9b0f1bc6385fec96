"""Sampled frequencies against the main model's own, over whole replies of three tokens."""

import itertools
from collections import Counter

import numpy as np
import pytest

from draftline.speculation.acceptance import Token, exact
from draftline.speculation.sampling import Sampler
from tests.rigs.scripted import PROMPT, Rig, ScriptedModel, chaotic

SIZE, LENGTH, TEMPERATURE, RUNS = 3, 3, 3.0, 3000
LIMIT = 54.05  # Chi-squared with 26 degrees of freedom exceeds this one time in a thousand.


def chi_squared(rule):
    main = chaotic(size=SIZE)
    rig = Rig(ScriptedModel(main, vocab_size=SIZE), ScriptedModel(chaotic(1, SIZE), vocab_size=SIZE))
    replies = [
        rig.reply(n=LENGTH, accept=rule, sampler=Sampler(seed=s, temperature=TEMPERATURE))
        for s in range(RUNS)
    ]
    assert sum(reply.accepted for reply in replies) > RUNS / 4
    seen = Counter(tuple(reply.tokens) for reply in replies)
    total = 0
    for tokens in itertools.product(range(SIZE), repeat=LENGTH):
        expected = RUNS
        for at, token in enumerate(tokens):
            weights = np.exp(main([*PROMPT, *tokens[:at]]) / TEMPERATURE)
            expected *= weights[token] / weights.sum()
        total += (seen[tokens] - expected) ** 2 / expected
    return total


def test_exact_acceptance_samples_the_main_model():
    assert chi_squared(exact) < LIMIT


def also_keeps_the_likeliest(draft, rows, history, sampler):
    if draft.tokens and draft.tokens[0] == np.argmax(rows[0]):
        yield Token(draft.tokens[0], drafted=True)
    else:
        yield from exact(draft, rows, history, sampler)


def draws_again_after_a_rejection(draft, rows, history, sampler):
    token = next(exact(draft, rows, history, sampler))
    if draft.tokens and not token.drafted:
        token = Token(
            Sampler(seed=sampler.seed + RUNS, temperature=TEMPERATURE).pick(rows[0], history), False
        )
    yield token


@pytest.mark.parametrize("broken", [also_keeps_the_likeliest, draws_again_after_a_rejection])
def test_a_broken_rule_is_caught(broken):
    assert chi_squared(broken) > LIMIT
