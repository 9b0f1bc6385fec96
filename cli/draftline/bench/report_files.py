"""Writes a machine report as Markdown, and as JSON beside that."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from pathlib import Path

from draftline.bench.machine import Model
from draftline.bench.machine_report import MachineReport
from draftline.bench.pass_costs import THREAD_WIDTHS
from draftline.errors import InputError, brief
from draftline.text.sizes import size

_TITLE = "# draftline machine report"
_MARKS = {".md": _TITLE.encode(), ".json": b'"report_version"'}


def check_writable(path: Path) -> None:
    """Refuses now what would fail minutes later. An earlier report may be replaced, but no other file."""
    if path.suffix != ".md":
        raise InputError(f"--report writes Markdown, with JSON beside it: end {path} with .md.")
    for suffix, mark in _MARKS.items():
        file = path.with_suffix(suffix)
        try:
            is_new = not file.exists()
            with file.open("ab+") as opened:
                opened.seek(0)
                start = opened.read(2**16)
            if is_new:
                file.unlink()
        except OSError as error:
            raise InputError(
                f"{file} cannot be written ({brief(error)}): give --report another path."
            ) from None
        if start and mark not in start:
            raise InputError(f"{file} exists, and is no earlier report: give --report another name.")


def as_json(report: MachineReport) -> str:
    return json.dumps(asdict(report), indent=2) + "\n"


def as_markdown(report: MachineReport) -> str:
    return "\n\n".join(_blocks(report)) + "\n"


def write(report: MachineReport, path: Path) -> None:
    try:
        path.write_text(as_markdown(report), encoding="utf-8")
        path.with_suffix(".json").write_text(as_json(report), encoding="utf-8")
    except OSError as error:
        raise InputError(f"{path} cannot be written ({brief(error)}): give --report another path.") from None


def _blocks(report: MachineReport) -> Iterator[str]:
    machine, build, text, costs = report.machine, report.build, report.text, report.costs
    gpus = ", ".join(f"{name} with {size(total)}" for name, total in machine.gpus.items())
    unused = machine.unused_gpu and f"{machine.unused_gpu}, which this build cannot use"
    yield _TITLE
    yield _table(
        ["", ""],
        {
            "System": machine.system,
            "CPU": f"{machine.cpu}; {machine.cores} cores of {machine.logical_cpus} logical CPUs",
            "Instruction sets": ", ".join(machine.instruction_sets) or "none that the kernels have",
            "Memory": size(machine.memory_bytes),
            "GPU": gpus or unused or "none",
            "Build": f"draftline {build.draftline}, llama-cpp-python {build.llama_cpp_python}",
            "Python": build.python,
            "GPU backends": ", ".join(build.gpu_backends) or "none",
            "llama.cpp's features": build.features.replace(" = 1", "").replace(" |", ","),
            "Self-test of the kernels": build.self_test + (build.kernels and f", for {build.kernels}"),
            "Weights": report.weights,
            "Main model": _model(report.main),
            "Draft model": _model(report.draft) if report.draft else "none",
        }.items(),
    )
    yield "## Is the text the same?"
    promise = "promises the same text" if text.repeatable else "promises the same text but for near-ties"
    yield f"A greedy answer of {text.tokens} tokens. On this build and these models, draftline {promise}."
    if report.weights.startswith("random"):
        yield "Random weights repeat themselves, so these speeds say nothing about real text."
    yield _table(
        ["drafts", "accepted", "tokens a second", "text"],
        (
            [
                one.drafts,
                f"{one.accepted} of {one.drafted}",
                f"{one.tokens_per_second or 0:,.1f}",
                one.verdict(repeatable=text.repeatable),
            ]
            for one in text.comparisons
        ),
    )
    yield "## The cost of a pass"
    whose = "draftline's" if costs.kernels else "llama.cpp's"
    on_cpu = f", with {costs.threads} threads and {whose} CPU kernels" if costs.by_threads else ""
    yield f"The main model after 64 tokens of context{on_cpu}."
    plain = costs.by_width[1]
    rows = {
        "ms": {width: _ms(seconds) for width, seconds in costs.by_width.items()},
        "in passes of one token": {
            width: f"{seconds / plain:.2f}" for width, seconds in costs.by_width.items()
        },
        "ms after another width": {
            width: _ms(seconds) for width, seconds in costs.after_another_width.items()
        },
        "gain of our kernels, on a stand-in": {
            width: f"{gain:.2f}" for width, gain in report.kernels_gain.items()
        },
    }
    yield _table(
        ["tokens", *costs.by_width],
        ([name, *(row.get(width, "") for width in costs.by_width)] for name, row in rows.items() if row),
    )
    if costs.by_threads:
        yield _table(
            ["threads", *costs.by_threads],
            (
                [
                    f"ms at width {width}",
                    *(_ms(own[width]) if width in own else "" for own in costs.by_threads.values()),
                ]
                for width in THREAD_WIDTHS
            ),
        )
    yield "## The speed-up that these predict"
    step = text.draft_step
    yield (
        f"A drafted token takes {_ms(step)} ms, or {step / plain:.0%} of a pass."
        if step
        else "Drafts are taken as free."
    ) + " The figures are for chains. Trees usually gain more."
    yield _table(
        ["drafted tokens that are right", *(f"{one.acceptance:.0%}" for one in report.predictions)],
        [
            ["best draft length", *(one.draft_length for one in report.predictions)],
            ["speed-up", *(f"{one.speed_up:.2f}" for one in report.predictions)],
        ],
    )
    yield f"This report took {report.seconds:.0f} s."


def _model(model: Model) -> str:
    where = f"{model.layers_on_gpu} of {model.layers + 1} on the GPU" if model.layers_on_gpu else "on the CPU"
    weights = f"{size(model.weight_bytes)} in {', '.join(model.formats)}"
    return f"{model.architecture}, {model.layers} layers, {model.vocabulary:,} tokens, {weights}; {where}"


def _ms(seconds: float) -> str:
    return f"{1e3 * seconds:.{0 if seconds >= 0.1 else 1 if seconds >= 0.01 else 2}f}"


def _table(header: Sequence[object], rows: Iterable[Sequence[object]]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in [header, ["---"] * len(header), *rows])
