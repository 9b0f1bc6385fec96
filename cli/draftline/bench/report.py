"""What a benchmark found, and its verdict. The fields are those of `bench --json`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from draftline.bench.figures import Ratio, Row, cost_by_width, row_of
from draftline.bench.noise import LEAST_RATIO, interval
from draftline.bench.systems import AUTO, PLAIN, Sample, System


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
    systems = [*ours, *peers]
    plain, auto = (samples[[system.name for system in ours].index(name)] for name in (PLAIN, AUTO))
    rows = [
        row_of(system, own, plain, auto, kinds, peer=index >= len(ours))
        for index, (system, own) in enumerate(zip(systems, samples, strict=True))
    ]
    by_name = {row.name: row for row in rows[: len(ours)]}
    winner = _winner(by_name, dict(zip(by_name, samples, strict=False)))
    verdict = _verdict(
        by_name[winner or AUTO], rows[len(ours) :], len(plain), changed, is_decided=bool(winner)
    )
    costs = cost_by_width([sample for own in samples for sample in own])
    return Report(len(plain), max_tokens, changed, rows, costs, winner or AUTO, verdict, bool(winner))


def spread(ratio: Ratio | None) -> str:
    return f"{ratio.overall:.2f} ({ratio.lowest:.2f} to {ratio.highest:.2f})" if ratio else "n/a"


def _speed(row: Row) -> float:
    return row.tokens_per_second or 0.0


def _winner(rows: Mapping[str, Row], samples: Mapping[str, Sequence[Sample]]) -> str | None:
    """Returns the winner's name, or None if noise hides it.

    A fixed setting must beat `auto` as well as plain decoding, because `auto` needs no tuning.
    """

    def beats(one: str, other: str) -> bool:
        is_ahead = _speed(rows[one]) > LEAST_RATIO * _speed(rows[other])
        return is_ahead and interval(samples[one], samples[other])[0] > 1

    ahead = [name for name in rows if beats(name, PLAIN) and beats(name, AUTO)]
    if ahead or beats(AUTO, PLAIN):
        return max(ahead or [AUTO], key=lambda name: _speed(rows[name]))
    is_hopeless = all(interval(samples[name], samples[PLAIN])[1] < LEAST_RATIO for name in rows)
    return PLAIN if is_hopeless else None


def _verdict(winner: Row, peers: Sequence[Row], answers: int, changed: bool, *, is_decided: bool) -> str:
    if winner.speed_up is None:
        return "No verdict: the answers were too short to time."
    verdict = "Drafting makes no difference or is slower here: plain decoding is as fast as any"
    if not is_decided:
        verdict = (
            f"Cannot tell from {answers} answers each: the differences are within the noise, so add prompts "
            f"or --repeats. auto had {winner.speed_up.overall:.2f} times the speed of plain decoding"
        )
    elif winner.name != PLAIN:
        text = (
            "the same text"
            if winner.same_text == answers
            else f"the same text in {winner.same_text} of {answers}"
        )
        verdict = (
            f"{winner.name} wins: {winner.speed_up.overall:.2f} times the speed of plain decoding, with "
        )
        verdict += "text changed by --accept lenient" if changed else text
    if peers and _speed(best := max(peers, key=_speed)):
        verdict += (
            f", and {_speed(winner) / _speed(best):.2f} times the speed of the fastest peer, {best.name}"
        )
    return f"{verdict}."
