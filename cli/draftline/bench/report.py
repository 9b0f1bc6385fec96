"""Sums up a benchmark, and names the winner. The fields are those of `bench --json`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from draftline.bench.figures import Ratio, Row, cost_by_width, interval, row_of
from draftline.bench.systems import AUTO, PLAIN, Sample, System

_LEAST_RATIO = 1.03
"""A smaller ratio of speeds counts as no difference, even if it is statistically significant."""


@dataclass(frozen=True)
class Report:
    answers: int
    """How many answers each system gave."""
    max_tokens: int
    changed: bool
    systems: list[Row]
    seconds_by_width: dict[int, float]
    winner: str
    verdict: str
    is_decided: bool
    """False if the measurements are too noisy to tell. `winner` is then only the default, `auto`."""


def report_on(
    ours: Sequence[System],
    peers: Sequence[System],
    samples: Sequence[Sequence[Sample]],
    kinds: Sequence[str],
    max_tokens: int,
    *,
    changed: bool,
) -> Report:
    named = {system.name: own for system, own in zip(ours, samples, strict=False)}
    rows = [
        row_of(system, own, named[PLAIN], named[AUTO], kinds, peer=index >= len(ours))
        for index, (system, own) in enumerate(zip([*ours, *peers], samples, strict=True))
    ]
    by_name = {row.name: row for row in rows if not row.peer}
    winner, peer_rows = _winner(by_name, named), rows[len(ours) :]
    verdict = _verdict(by_name[winner or AUTO], peer_rows, len(kinds), changed, is_decided=bool(winner))
    costs = cost_by_width([sample for own in samples for sample in own])
    return Report(len(kinds), max_tokens, changed, rows, costs, winner or AUTO, verdict, bool(winner))


def spread(ratio: Ratio | None) -> str:
    return f"{ratio.overall:.2f} ({ratio.lowest:.2f} to {ratio.highest:.2f})" if ratio else "n/a"


def _speed(row: Row) -> float:
    return row.tokens_per_second or 0.0


def _winner(rows: Mapping[str, Row], samples: Mapping[str, Sequence[Sample]]) -> str | None:
    """Returns the winner's name, or None if noise hides it.

    A fixed setting must beat `auto` as well as plain decoding, because `auto` needs no tuning.
    """

    def beats(one: str, other: str) -> bool:
        is_ahead = _speed(rows[one]) > _LEAST_RATIO * _speed(rows[other])
        return is_ahead and interval(samples[one], samples[other])[0] > 1

    ahead = [name for name in rows if beats(name, PLAIN) and beats(name, AUTO)]
    if ahead or beats(AUTO, PLAIN):
        return max(ahead or [AUTO], key=lambda name: _speed(rows[name]))
    is_hopeless = all(interval(samples[name], samples[PLAIN])[1] < _LEAST_RATIO for name in rows)
    return PLAIN if is_hopeless else None


def _verdict(winner: Row, peers: Sequence[Row], answers: int, changed: bool, *, is_decided: bool) -> str:
    if winner.speed_up is None:
        return "No verdict: the answers were too short to time."
    gain = f"{winner.speed_up.overall:.2f} times the speed of plain decoding"
    if not is_decided:
        verdict = (
            f"Cannot tell from {answers} answers each: the differences are within the noise, so add prompts "
            f"or --repeats. auto had {gain}"
        )
    elif winner.name == PLAIN:
        verdict = "Drafting makes no difference or is slower here: plain decoding is as fast as any"
    elif changed:
        verdict = f"{winner.name} wins: {gain}, with text changed by --accept lenient"
    else:
        share = "" if winner.same_text == answers else f" in {winner.same_text} of {answers}"
        verdict = f"{winner.name} wins: {gain}, with the same text{share}"
    if peers and _speed(best := max(peers, key=_speed)):
        lead = _speed(winner) / _speed(best)
        verdict += f", and {lead:.2f} times the speed of the fastest peer, {best.name}"
    return f"{verdict}."
