"""Compute a report's figures from samples. A figure is None where there was nothing to measure."""

import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import compress

from draftline.bench.systems import Sample, System

_STUDENT_T = {1: 12.71, 2: 4.30, 3: 3.18, 4: 2.78, 5: 2.57, 7: 2.36, 10: 2.23, 15: 2.13, 30: 2.04}
"""Student's t for a two-sided 95% interval, by degrees of freedom."""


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
    passes = [one for sample in own for one in sample.passes]
    drafters: dict[str, Counter[str]] = defaultdict(Counter)
    for sample in own:
        for name, counts in sample.drafters.items():
            drafters[name].update(counts)
    pairs = list(zip(own, plain, strict=True))
    by_kind = {kind: _ratio([*compress(pairs, (one == kind for one in kinds))]) for kind in kinds if kind}
    return Row(
        name=system.name,
        peer=peer,
        tokens_per_second=_speed(own),
        speed_up=_ratio(pairs),
        auto_speed_up=_ratio([*zip(auto, own, strict=True)]),
        speed_up_by_kind={kind: ratio.overall if ratio else None for kind, ratio in by_kind.items()},
        tokens_per_pass=sum(one.generated_tokens - 1 for one in own) / len(passes) if passes else None,
        same_text=sum(map(_same, own, plain)),
        prompt_tokens_per_second=_rate([(one.prompt_tokens, one.prompt_seconds) for one in own]),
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


def interval(ours: Sequence[Sample], theirs: Sequence[Sample]) -> tuple[float, float]:
    """Returns a 95% confidence interval for the ratio of two speeds, from its logarithm on each prompt."""
    logs = [*map(math.log, _each_ratio(zip(ours, theirs, strict=True)))]
    if len(logs) < 2:
        return 0.0, math.inf
    student = _STUDENT_T[max(degrees for degrees in _STUDENT_T if degrees < len(logs))]
    middle, margin = statistics.mean(logs), student * statistics.stdev(logs) / math.sqrt(len(logs))
    return math.exp(middle - margin), math.exp(middle + margin)


def _same(one: Sample, other: Sample) -> bool:
    return list(one.tokens) == list(other.tokens) if one.tokens else one.text == other.text


def _rate(work: Sequence[tuple[int, float]]) -> float | None:
    tokens, seconds = sum(tokens for tokens, _ in work), sum(seconds for _, seconds in work)
    return tokens / seconds if tokens > 0 and seconds > 0 else None


def _speed(samples: Iterable[Sample]) -> float | None:
    return _rate([(one.generated_tokens - 1, one.decode_seconds) for one in samples])


def _each_ratio(pairs: Iterable[tuple[Sample, Sample]]) -> list[float]:
    speeds = ((_speed([one]), _speed([other])) for one, other in pairs)
    return [ours / theirs for ours, theirs in speeds if ours and theirs]


def _ratio(pairs: Sequence[tuple[Sample, Sample]]) -> Ratio | None:
    ours, theirs = map(_speed, zip(*pairs, strict=True))
    each = _each_ratio(pairs)
    return Ratio(ours / theirs, min(each), max(each)) if ours and theirs and each else None
