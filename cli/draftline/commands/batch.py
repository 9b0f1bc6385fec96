"""`draftline batch` answers every row of a file."""

import json
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from draftline.commands.options import option, with_options
from draftline.errors import CUT_SHORT, InputError, RunError
from draftline.settings.schema import OPTIONS


@with_options([name for name in OPTIONS if name not in ("prompt", "file", "show_drafts", "keep_alive")])
def batch(
    profile: str | None,
    flags: dict[str, object],
    prompts: Annotated[
        Path,
        typer.Argument(
            metavar="FILE",
            help="One prompt a line, an .xlsx, CSV or TSV table, JSON, or a batch of OpenAI's or vLLM's.",
        ),
    ],
    output: Annotated[
        Path | None,
        option("-o --output FILE", "Where the results go, as JSON Lines. With --table, it may be left out."),
    ] = None,
    column: Annotated[
        str | None, option("--column NAME", "The column or key that holds the prompts, if not prompt.")
    ] = None,
    sheet: Annotated[str | None, option("--sheet NAME", "The workbook's sheet, if not the first.")] = None,
    table: Annotated[
        Path | None,
        option("--table FILE", "Also write the input's columns and the answers, as .xlsx, .csv or .tsv."),
    ] = None,
    overwrite: Annotated[
        bool, option("--overwrite", "Start again, and drop the results of earlier runs.")
    ] = False,
) -> None:
    """Answer every prompt of a file. If it is stopped, the same command goes on where it was.

    \b
    draftline batch prompts.txt -o answers.jsonl
    draftline batch reviews.csv --column text --json-schema label.json --table labelled.csv
    """
    from draftline.batch.results import Results
    from draftline.batch.rows import open_rows
    from draftline.batch.run import Batch
    from draftline.batch.survey import survey
    from draftline.batch.table import Table, check_table_path
    from draftline.commands.prompt_input import note_unused
    from draftline.commands.terminal.reporter import TerminalReporter
    from draftline.settings.resolve import resolve

    reporter, settings = TerminalReporter(), resolve(profile, flags)
    note_unused(settings, reporter)
    if not (output := output or (table and Path(f"{table}.jsonl"))):
        raise InputError(
            "The results need a file: name one with --output, or with --table for a spreadsheet."
        )
    if str(output) == "-" or (output.exists() and prompts.exists() and output.samefile(prompts)):
        raise InputError("The results need a file of their own: name another with --output.")
    if table:
        check_table_path(table, prompts, output)
    elif output.suffix.lower() in (".csv", ".tsv", ".xlsx"):
        reporter.note(f"{output} will hold JSON Lines, whatever its name. For a spreadsheet, use --table.")
    reading = open_rows(
        prompts, column, settings.prompt_template, encoding=settings.encoding, sheet=sheet, reporter=reporter
    )
    with reading as rows, Results(output) as results:
        is_begun = not overwrite and any(results.ordered)
        survey(rows, settings, reporter, needs_system="system" in flags and not is_begun)
        work = Batch(rows, results, settings, reporter, overwrite=overwrite)
        spreadsheet = table and Table(table, rows, results, settings)
        with closing(work.matching):
            if spreadsheet:
                spreadsheet.claim(work.matching, work.outcome.rows, overwrite=overwrite)
            outcome = work.run()
        if spreadsheet:
            spreadsheet.write(reporter)
    if settings.json:
        print(json.dumps(asdict(outcome)), flush=True)
    if work.unusable:
        reporter.note(
            f"{work.unusable:,} of the answers were cut short, and do not fit the schema or grammar. "
            "Rerun with a larger --max-tokens or --ctx-size, which redoes only those."
        )
    if settings.stats:
        counts = (
            f"{outcome.answered:,} answered, {outcome.kept:,} kept from before, {outcome.failed:,} failed"
        )
        reporter.aside(counts + f", {outcome.cut:,} cut short" * bool(outcome.cut))
    if outcome.failed:
        raise RunError(
            f"{outcome.failed:,} of {outcome.rows:,} rows failed: see each `error` in {output}, then rerun."
        )
    if work.unusable:
        raise typer.Exit(CUT_SHORT)
