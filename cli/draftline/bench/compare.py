"""Run systems interleaved, prompt by prompt, so that a drifting machine slows them all alike."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from draftline.bench.systems import Sample, System
from draftline.reporting import Advance


@dataclass(frozen=True)
class Ratio:
    """Of two overall rates, with the lowest and highest ratio on a single prompt."""

    overall: float
    lowest: float
    highest: float


@dataclass(frozen=True)
class Row:
    """One system, and how many times better the first system did. None where nothing was timed."""

    name: str
    tokens_per_second: float | None
    speed_up: Ratio | None
    prompt_tokens_per_second: float | None
    prompt_speed_up: Ratio | None
    same_tokens: int
    prompts: int
    peak_memory: int | None


def compare(systems: Sequence[System], prompts: Sequence[str], advance: Advance) -> list[Row]:
    total = (len(prompts) + 1) * len(systems)
    samples: list[list[Sample]] = [[] for _ in systems]
    # An untimed first turn pages the weights in. Its prompt is not one that a peer could learn phrases from.
    for turn, prompt in enumerate(["Say hello.", *prompts]):
        for step in range(len(systems)):
            advance(turn * len(systems) + step, total)
            index = (turn + step) % len(systems)  # Who goes first rotates.
            samples[index].append(systems[index].run(prompt))
    return [_row(system, own[1:], samples[0][1:]) for system, own in zip(systems, samples, strict=True)]


def _row(system: System, own: list[Sample], first: list[Sample]) -> Row:
    return Row(
        name=system.name,
        tokens_per_second=_rate(_decoding(own)),
        speed_up=_ratio(_decoding(first), _decoding(own)),
        prompt_tokens_per_second=_rate(_reading(own)),
        prompt_speed_up=_ratio(_reading(first), _reading(own)),
        same_tokens=sum(a.tokens == b.tokens for a, b in zip(own, first, strict=True)),
        prompts=len(own),
        peak_memory=system.peak_memory(),
    )


Work = NDArray[np.float64]
"""A row of (tokens, seconds) for each prompt."""


def _decoding(samples: list[Sample]) -> Work:
    return np.array([(len(sample.tokens) - 1, sample.decode_seconds) for sample in samples])


def _reading(samples: list[Sample]) -> Work:
    return np.array([(sample.prompt_tokens, sample.prompt_seconds) for sample in samples])


def _rate(work: Work) -> float | None:
    tokens, seconds = work.sum(axis=0)
    return float(tokens / seconds) if tokens > 0 and seconds > 0 else None


def _ratio(ours: Work, theirs: Work) -> Ratio | None:
    timed = (ours > 0).all(axis=1) & (theirs > 0).all(axis=1)
    our_rate, their_rate = _rate(ours), _rate(theirs)
    if not (our_rate and their_rate and timed.any()):
        return None
    each = (ours[timed, 0] / ours[timed, 1]) / (theirs[timed, 0] / theirs[timed, 1])
    return Ratio(our_rate / their_rate, float(each.min()), float(each.max()))
