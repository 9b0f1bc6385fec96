"""Compute a report's figures from samples. A figure is None where there was nothing to measure."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from draftline.bench.systems import Sample, System


@dataclass(frozen=True)
class Ratio:
    """The ratio of two overall speeds, with the lowest and highest ratio on a single prompt."""

    overall: float
    lowest: float
    highest: float


@dataclass(frozen=True)
class Row:
    """The figures of one system."""

    name: str
    peer: bool
    tokens_per_second: float | None
    speed_up: Ratio | None
    """This system's speed over that of plain decoding, measured in the same run."""
    auto_speed_up: Ratio | None
    """The speed of `auto` over that of this system."""
    speed_up_by_kind: dict[str, float | None]
    tokens_per_pass: float | None
    same_text: int
    """How many answers were identical to those of plain decoding."""
    prompt_tokens_per_second: float | None
    peak_memory: int | None
    acceptance_by_position: list[float]
    """For each depth, the share of the proposals at least that deep that were accepted up to it."""
    drafters: dict[str, dict[str, int]]


def row_of(
    system: System,
    own: Sequence[Sample],
    plain: Sequence[Sample],
    auto: Sequence[Sample],
    kinds: Sequence[str],
    *,
    peer: bool,
) -> Row:
    work, plain_work = _decoding(own), _decoding(plain)
    passes = [one for sample in own for one in sample.passes]
    drafters: dict[str, Counter[str]] = defaultdict(Counter)
    for sample in own:
        for name, counts in sample.drafters.items():
            drafters[name].update(counts)
    by_kind = {kind: np.array(kinds) == kind for kind in kinds if kind}
    return Row(
        name=system.name,
        peer=peer,
        tokens_per_second=_rate(work),
        speed_up=_ratio(work, plain_work),
        auto_speed_up=_ratio(_decoding(auto), work),
        speed_up_by_kind={
            kind: ratio.overall if (ratio := _ratio(work[some], plain_work[some])) else None
            for kind, some in by_kind.items()
        },
        tokens_per_pass=float(work[:, 0].sum() / len(passes)) if passes else None,
        same_text=sum(map(_same, own, plain)),
        prompt_tokens_per_second=_rate(np.array([(one.prompt_tokens, one.prompt_seconds) for one in own])),
        peak_memory=system.peak_memory(),
        acceptance_by_position=[
            statistics.mean(float(one.accepted > at) for one in passes if one.depth > at)
            for at in range(max((one.depth for one in passes), default=0))
        ],
        drafters={name: dict(counts) for name, counts in sorted(drafters.items())},
    )


def cost_by_width(samples: Sequence[Sample]) -> dict[int, float]:
    """Returns the median seconds of the main model's passes, for each width."""
    seconds = defaultdict(list)
    for sample in samples:
        for one in sample.passes:
            seconds[one.width].append(one.seconds)
    return {width: statistics.median(seconds[width]) for width in sorted(seconds)}


def _same(one: Sample, other: Sample) -> bool:
    return list(one.tokens) == list(other.tokens) if one.tokens else one.text == other.text


Work = NDArray[np.float64]
"""A row of (tokens, seconds) for each prompt."""


def _decoding(samples: Sequence[Sample]) -> Work:
    return np.array([(sample.generated_tokens - 1, sample.decode_seconds) for sample in samples])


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
