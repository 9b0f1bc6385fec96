"""Acceptance rules. Each picks the token for one scored row, and a round goes on while that was drafted."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import numpy as np

from draftline.decoding.model import Logits
from draftline.decoding.noise import uniform
from draftline.decoding.proposal import Draw
from draftline.decoding.sampler import Sampler


class Row(NamedTuple):
    """The main model's logits after `history`, and what was drafted for that place."""

    logits: Logits
    history: Sequence[int]
    guesses: Collection[int]
    draw: Draw | None


Rule = Callable[[Row, Sampler], int]


def exact(row: Row, sampler: Sampler) -> int:
    """Picks the token that the main model would pick without a draft."""
    return sampler.pick(row.logits, row.history)


def rejection(row: Row, sampler: Sampler) -> int:
    """Speculative sampling (Chen et al., arXiv 2302.01318).

    A sampled token is tested even if it was then left out of the draft. Being left out may depend on the
    token, so testing only the others would bias the distribution. If no guess was sampled, this is `exact`.
    """
    if row.draw is None:
        return exact(row, sampler)
    token, drawn_from = row.draw
    candidates = sampler.candidates(row.logits, row.history)
    main = sampler.probabilities(candidates)
    everywhere = np.zeros(len(row.logits))
    everywhere[drawn_from.tokens] = sampler.probabilities(drawn_from)
    test, pick = uniform(sampler.seed, len(row.history), np.array([-1, -2]))
    surplus = np.maximum(main - everywhere[candidates.tokens], 0).cumsum()
    if test * everywhere[token] < main[candidates.tokens == token].sum() or not surplus[-1]:
        return token
    return int(candidates.tokens[surplus.searchsorted(pick * surplus[-1])])


def lenient(lenience: float) -> Rule:
    """Keep the likeliest guess if it is nearly as likely as the top token. This changes the text."""

    def rule(row: Row, sampler: Sampler) -> int:
        guesses = np.array([*row.guesses], np.intp)
        if sampler.constraint:
            guesses = guesses[sampler.constraint.allows(row.history, len(row.history), guesses)]
        if len(guesses):
            logits = sampler.penalised(row.logits, row.history)
            best = int(guesses[logits[guesses].argmax()])
            (top,) = sampler.shortlist(row.logits, row.history, 1).tokens
            if math.exp(float(logits[best] - logits[top]) / (sampler.temperature or 1)) >= 1 - lenience:
                return best
        return exact(row, sampler)

    return rule


RULES: dict[str, Callable[[float], Rule]] = {
    "exact": lambda _: exact,
    "rejection": lambda _: rejection,
    "lenient": lenient,
}
"""For each value of `--accept`, a function that takes the lenience and returns the rule."""
