"""What a benchmark found, and its verdict. The fields are those of `bench --json`."""

from collections.abc import Sequence
from dataclasses import dataclass

from draftline.bench.figures import Ratio, Row, cost_by_width, row_of
from draftline.bench.systems import AUTO, PLAIN, Sample, System

_NOISE = 1.03
"""A smaller ratio is no difference."""


@dataclass(frozen=True)
class Report:
    answers: int
    """For each system."""
    max_tokens: int
    changed: bool
    systems: list[Row]
    seconds_by_width: dict[int, float]
    winner: str
    verdict: str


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
    winner = _winner(rows[: len(ours)])
    verdict = _verdict(winner, rows[len(ours) :], len(plain), changed)
    costs = cost_by_width([sample for own in samples for sample in own])
    return Report(len(plain), max_tokens, changed, rows, costs, winner.name, verdict)


def spread(ratio: Ratio | None) -> str:
    return f"{ratio.overall:.2f} ({ratio.lowest:.2f} to {ratio.highest:.2f})" if ratio else "n/a"


def _speed(row: Row) -> float:
    return row.tokens_per_second or 0.0


def _winner(rows: Sequence[Row]) -> Row:
    """A tie goes to plain decoding, and then to `auto`, which has nothing to tune."""
    level = [row for row in rows if _speed(row) * _NOISE >= max(map(_speed, rows))]
    return max(level, key=lambda row: (row.name == PLAIN, row.name == AUTO, _speed(row)))


def _verdict(winner: Row, peers: Sequence[Row], answers: int, changed: bool) -> str:
    if winner.speed_up is None:
        return "No verdict: the answers were too short to time."
    verdict = "Drafting makes no difference or is slower here: plain decoding is as fast as any"
    if winner.name != PLAIN:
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
