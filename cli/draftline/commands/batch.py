"""`draftline batch`."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from draftline.commands.options import with_options
from draftline.errors import InputError, RunError
from draftline.settings.schema import OPTIONS

_PANEL = "Batch"


@with_options([name for name in OPTIONS if name not in ("prompt", "file", "show_drafts")])
def batch(
    profile: str | None,
    flags: dict[str, object],
    prompts: Annotated[
        Path,
        typer.Argument(
            metavar="FILE",
            help="JSON Lines, a JSON array, CSV or TSV with a prompt column, or one prompt a line.",
        ),
    ],
    output: Annotated[
        Path,
        typer.Option(
            "-o", "--output", metavar="FILE", help="The results, as JSON Lines.", rich_help_panel=_PANEL
        ),
    ],
    overwrite: Annotated[
        bool,
        typer.Option("--overwrite", help="Drop the results that it has already.", rich_help_panel=_PANEL),
    ] = False,
) -> None:
    """Answer every prompt of a file. A rerun continues.

    \b
    draftline batch prompts.txt -o answers.jsonl
    draftline batch reviews.csv -o labels.jsonl -P qwen3-8b --json-schema label.json
    """
    from draftline.batch.results import Results
    from draftline.batch.rows import open_rows
    from draftline.batch.run import run_batch
    from draftline.commands.prompt_input import note_unused
    from draftline.settings.resolve import resolve
    from draftline.terminal.reporter import TerminalReporter

    reporter, settings = TerminalReporter(), resolve(profile, flags)
    note_unused(settings, reporter)
    if str(output) == "-" or (output.exists() and prompts.exists() and output.samefile(prompts)):
        raise InputError("The results need a file of their own: name another with --output.")
    with open_rows(prompts) as rows, Results(output) as results:
        outcome = run_batch(rows, results, settings, reporter, overwrite=overwrite)
    if settings.json:
        print(json.dumps(asdict(outcome)), flush=True)
    if settings.stats:
        reporter.aside(
            f"{outcome.answered:,} answered, {outcome.kept:,} kept from before, {outcome.failed:,} failed"
        )
    if outcome.failed:
        raise RunError(
            f"{outcome.failed:,} of {outcome.rows:,} rows failed: see each `error` in {output}, then rerun."
        )
