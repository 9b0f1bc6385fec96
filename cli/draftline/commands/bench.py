"""`draftline bench` compares the ways of drafting, and any peers, on this machine."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import typer

from draftline.commands.options import for_engine, whole_numbers, with_options
from draftline.errors import InputError
from draftline.settings.schema import COMMAND_ONLY, MAX_DRAFT, OPTIONS, key

_SEED = 1
_PANEL = "Benchmark"
_LENGTHS = "2,4,8"

_LEFT_OUT = {*COMMAND_ONLY, "parallel", "prompt_cache", "prompt_cache_size", "logprobs"} - {"json"}
BENCH_OPTIONS = [name for name in OPTIONS if name not in _LEFT_OUT]


@with_options(BENCH_OPTIONS)
def bench(
    profile: str | None,
    flags: dict[str, object],
    prompts: Annotated[
        Path | None,
        typer.Argument(
            metavar="FILE",
            help='Prompts as for batch, each perhaps with a "category". Default: our own.',
            show_default=False,
        ),
    ] = None,
    lengths: Annotated[
        str, typer.Option(metavar="N,N", help="The fixed draft lengths to try.", rich_help_panel=_PANEL)
    ] = _LENGTHS,
    repeats: Annotated[
        int | None,
        typer.Option(
            min=1,
            max=1000,
            metavar="N",
            help="Runs of each prompt. Default: one, and more while the result is unclear.",
            rich_help_panel=_PANEL,
        ),
    ] = None,
    peer: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME=COMMAND",
            help="A llama-server command line, without host or port. {model} and {draft} stand for the "
            "pair's files. Repeatable.",
            rich_help_panel=_PANEL,
        ),
    ] = None,
    save: Annotated[
        str | None,
        typer.Option(
            metavar="NAME",
            help="Save the winner as a new profile, or auto if there is none.",
            rich_help_panel=_PANEL,
        ),
    ] = None,
    report_file: Annotated[
        Path | None,
        typer.Option(
            "--report",
            metavar="FILE.md",
            help="Instead, write a report on this machine to share, with FILE.json beside it. Unless you "
            "name a model, it runs on random weights and downloads nothing.",
            rich_help_panel=_PANEL,
        ),
    ] = None,
) -> None:
    """Compare plain decoding, fixed drafts and auto on this machine. It takes a few minutes.

    \b
    draftline bench
    draftline bench prompts.txt -P qwen3-8b --temp 0 --save fastest
    draftline bench --peer 'llama.cpp=llama-server -m {model}'
    draftline bench --report machine.md
    """
    if report_file is not None:
        others: dict[str, object] = {"FILE": prompts, "--lengths": lengths != _LENGTHS, "--repeats": repeats}
        others |= {"--peer": peer, "--save": save is not None}
        _report(report_file, profile, flags, [name for name, given in others.items() if given])
        return

    from draftline.bench.peer import filled_in, parse_commands
    from draftline.bench.prompts import read_prompts
    from draftline.bench.run import measure
    from draftline.bench.systems import line_up
    from draftline.commands.terminal.bench_report import show
    from draftline.commands.terminal.reporter import TerminalReporter
    from draftline.engine.engine import Engine, pull
    from draftline.settings import saving
    from draftline.settings.resolve import request_settings, resolve

    reporter = TerminalReporter()
    settings = resolve(profile, flags)
    fixed_lengths = whole_numbers(lengths, "--lengths", MAX_DRAFT)
    if peer and settings.constrained:
        raise InputError("A peer would not get the grammar, and so do other work: drop one of the two.")
    cases = read_prompts(prompts, settings.encoding) if prompts else []
    commands = parse_commands(peer or ())
    target = None if save is None else saving.new_path(save)

    model, draft = pull(profile, reporter=reporter, **for_engine(flags))
    commands = filled_in(commands, model, draft)
    settings = settings if draft else replace(settings, draft=None)  # As --draft auto may have found none.
    ways = line_up(settings, fixed_lengths)
    tried = {name: request_settings(settings, options) for name, options in ways.items()}
    seeded = replace(settings, seed=_SEED if settings.seed is None else settings.seed)
    measured = replace(settings, parallel=None, prompt_cache=False, is_draft_required=True)
    with Engine.from_settings(measured, reporter) as engine:
        report = measure(engine, seeded, ways, commands, cases, repeats, reporter)
    if settings.json:
        print(json.dumps(asdict(report)), flush=True)
    else:
        show(report)
    if target:
        # The length of an answer was the benchmark's, unless a profile set it.
        lasting = resolve(profile, {name: value for name, value in flags.items() if name != "max_tokens"})
        winner = replace(tried[report.winner], max_tokens=lasting.max_tokens)
        saving.save(target, {"description": report.verdict, **saving.standalone(winner)})
        reporter.aside(f"Saved as {target}: use it with -P {save}")


def _report(path: Path, profile: str | None, flags: dict[str, object], of_comparison: list[str]) -> None:
    from draftline.bench import machine_report, report_files
    from draftline.commands.terminal.reporter import TerminalReporter
    from draftline.settings.resolve import resolve

    if unused := [
        *of_comparison,
        *(f"--{key(name)}" for name in flags if name not in machine_report.OPTIONS_USED),
    ]:
        raise InputError(
            f"--report does the same work on every machine, and takes no {unused[0]}: leave it out."
        )
    has_model = profile is not None or "model" in flags
    if not has_model and (named := flags.keys() & {"draft", "lora"}):
        raise InputError(
            f"--{min(named)} does not suit --report's random weights: name a model with --model too."
        )
    settings, reporter = resolve(profile, flags), TerminalReporter()
    report_files.check_writable(path)
    report = machine_report.make(settings, reporter, has_model=has_model)
    report_files.write(report, path)
    print(
        report_files.as_json(report) if settings.json else report_files.as_markdown(report),
        end="",
        flush=True,
    )
    reporter.aside(
        f"Saved as {path} and {path.with_suffix('.json')}. Neither holds a prompt, a path or a name."
    )
