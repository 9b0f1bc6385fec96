"""Prints a benchmark's report as tables and small charts on standard output."""

import statistics
from collections.abc import Mapping, Sequence

from draftline.bench.figures import Row
from draftline.bench.report import Report, spread
from draftline.bench.systems import AUTO
from draftline.commands.terminal.drafts import label
from draftline.commands.terminal.escape import inert
from draftline.commands.terminal.table import print_chart, print_table

_POSITIONS = 8


def show(report: Report) -> None:
    ours = [row for row in report.systems if not row.peer]
    auto = next(row for row in ours if row.name == AUTO)
    cells = [_cells(row, report) for row in ours]
    print(f"Answers for each: {report.answers}, of up to {report.max_tokens} tokens, interleaved.")
    print("A speed-up is over plain decoding as measured here: in all (worst answer to best).\n")
    print_table(["", "tokens/s", "speed-up", "tokens a pass", "same text"], cells)
    if len(ours) < len(report.systems):
        print()
        _show_peers([auto, *report.systems[len(ours) :]], report.answers)
    if len(auto.speed_up_by_kind) > 1:
        print()
        drafting, kinds = ours[1:], auto.speed_up_by_kind
        cells = [[kind, *(_number(row.speed_up_by_kind[kind], 2) for row in drafting)] for kind in kinds]
        print_table(["speed-up", *(row.name for row in drafting)], cells)
    shares = enumerate(auto.acceptance_by_position[:_POSITIONS], 1)
    bars = [(str(at), share, f"{share:.0%}") for at, share in shares]
    print_chart("Drafts kept up to each position, under auto", bars, 1)
    print_chart("A pass of the main model, by width", _cost_bars(report.seconds_by_width))
    counts = ((name, own["accepted"], own["drafted"]) for name, own in auto.drafters.items())
    bars = [(label(name), kept, f"{kept} of {drafted}") for name, kept, drafted in counts]
    print_chart("Tokens kept from each drafter, under auto", bars)
    print(f"\n{inert(report.verdict)}", flush=True)


def _cells(row: Row, report: Report) -> list[str]:
    speed, per_pass = _number(row.tokens_per_second), _number(row.tokens_per_pass, 2)
    if row is report.systems[0]:
        return [row.name, speed, "", per_pass, ""]
    same = f"{row.same_text} of {report.answers}" + (" (changed)" if report.changed else "")
    return [row.name, speed, spread(row.speed_up), per_pass, same]


def _show_peers(rows: Sequence[Row], answers: int) -> None:
    cells = [
        [
            row.name,
            _number(row.tokens_per_second),
            spread(row.auto_speed_up) if row.peer else "",
            _number(row.prompt_tokens_per_second),
            f"{row.same_text} of {answers}",
            _number(row.peak_memory and row.peak_memory / 1e9, 2),
        ]
        for row in rows
    ]
    print_table(["", "tokens/s", "auto over it", "prompt/s", "same text", "peak GB"], cells)


def _cost_bars(seconds_by_width: Mapping[int, float]) -> list[tuple[str, float, str]]:
    """Returns a bar for each group of widths. The groups end at powers of two."""
    groups: dict[int, list[int]] = {}
    for width in seconds_by_width:
        groups.setdefault((width - 1).bit_length(), []).append(width)
    bars = []
    for widths in groups.values():
        seconds = statistics.median(seconds_by_width[width] for width in widths)
        name = f"{widths[0]} to {widths[-1]}" if len(widths) > 1 else str(widths[0])
        bars.append((name, seconds, f"{1e3 * seconds:.1f} ms"))
    return bars


def _number(value: float | None, digits: int = 1) -> str:
    return "n/a" if value is None else f"{value:.{digits}f}"
