"""Answer the rows that have no result yet."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice

from draftline.batch import fingerprint
from draftline.batch.answering import Task, in_order
from draftline.batch.earlier import Earlier
from draftline.batch.results import Result, Results
from draftline.batch.rows import Row, Rows
from draftline.engine.engine import Engine
from draftline.errors import InputError
from draftline.placement.pair import note_no_draft, with_draft_on_disk
from draftline.reporting import Reporter
from draftline.settings.schema import OPTIONS, Settings
from draftline.text.wrapping import INPUT

_BATCH_SIZE = 32


@dataclass
class Outcome:
    """Counts of rows. These are the fields of `batch --json`."""

    rows: int
    kept: int = 0
    """Those that an earlier run answered."""
    answered: int = 0
    failed: int = 0
    cut: int = 0
    """Of those kept and answered, the ones that a limit ended before the model did."""


def run_batch(
    rows: Rows, results: Results, settings: Settings, reporter: Reporter, *, overwrite: bool
) -> Outcome:
    """Answers the rows that have no result yet. Failed rows are retried, as they may have been mended."""
    outcome = Outcome(_survey(rows, settings, reporter))
    earlier = Earlier(None if overwrite else results, settings, reporter)
    present, outcome.kept = earlier.check(rows)
    if outcome.kept < outcome.rows:
        _answer(rows, results, earlier, present, outcome, reporter)
    outcome.cut = sum(result.get("finish_reason", "stop") != "stop" for result in results.read())
    return outcome


def _answer(
    rows: Rows, results: Results, earlier: Earlier, present: int, outcome: Outcome, reporter: Reporter
) -> None:
    """Answers and stores the rows that are due. `present` is how many results the file has already."""
    left, settings = outcome.rows - outcome.kept, with_draft_on_disk(earlier.settings, reporter)
    with (
        Engine.from_settings(settings, reporter, batch_size=min(left, _BATCH_SIZE)) as engine,
        reporter.progress(f"Answering {left:,} of {outcome.rows:,} prompts") as advance,
    ):

        def answered(pairs: Iterable[tuple[Row, Result | None]]) -> Iterator[Result]:
            tasks = (Task(row, before, is_due=earlier.is_due(row, before)) for row, before in pairs)
            for task in in_order(engine, tasks):
                if task.new:
                    outcome.failed += "error" in task.new
                    outcome.answered += "error" not in task.new
                    advance(outcome.answered + outcome.failed, left)
                yield earlier.stamped(_result(task, earlier.made_with, reporter), is_new=bool(task.new))

        advance(0, left)
        if present > outcome.kept:
            results.replace(
                answered((row, result) for result, row in zip(results.read(), rows, strict=False))
            )
        results.tidy(keep=bool(present))
        for result in answered((row, None) for row in islice(rows, present, None)):
            results.append(result)
    note_no_draft(settings, reporter)


def _result(task: Task, made_with: str, reporter: Reporter) -> Result:
    row, before, new = task.row, task.before, task.new
    if before and not new:
        return before
    assert new
    if before and "error" not in before and "error" in new:
        reporter.note(f"{new['error']} Its earlier answer is kept.")
        return before
    custom_id = dict(row.record.fields).get("custom_id") if row.record else None
    ids = {"id": row.id} | ({"custom_id": custom_id} if isinstance(custom_id, str | int) else {})
    return {**ids, **new, "fingerprint": str(fingerprint.of_row(row, made_with))}


def _survey(rows: Rows, settings: Settings, reporter: Reporter) -> int:
    """Counts the rows. Reading them all first reports a flaw in the file now, and not hours later."""
    total, options, guesses, usable, first_error = 0, set(), set(), False, ""
    for row in rows:
        total += 1
        options |= OPTIONS.keys() & {name.replace("-", "_") for name in row.other_keys}
        guesses.add(row.guess)
        usable, first_error = usable or not row.error, first_error or row.error
    unknown = ", ".join(f"{{{name}}}" for name in rows.not_filled_in)
    if unknown and INPUT not in (settings.prompt_template or "") and not rows.filled_in:
        raise InputError(
            f"The template has neither {INPUT} nor a column of the file, only {unknown}: correct it."
        )
    if not usable:
        raise InputError(f"The batch file has no usable prompt. {first_error or 'Write one a line.'}")
    if unknown:
        reporter.note(f"The file has no column for {unknown}, so that stays in the template as it is.")
    for guess in sorted(filter(None, guesses)):
        reporter.note(f"The rows are read as {guess}.")
    if options:
        reporter.note(
            f"A row cannot set {', '.join(sorted(options))}: give that as an option, or in the profile."
        )
    return total
