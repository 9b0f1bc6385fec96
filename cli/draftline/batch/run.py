"""Answer the rows that have no result yet."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice

from draftline.answer import Answer
from draftline.batch import fingerprint
from draftline.batch.results import Result, Results
from draftline.batch.rows import Row, Rows
from draftline.engine import Engine
from draftline.errors import DraftlineError, InputError, WorkerError
from draftline.models.sampling_defaults import sampling_defaults
from draftline.placement.loading import main_context
from draftline.placement.pair import find_pair
from draftline.reporting import Reporter
from draftline.settings.schema import MODEL_DEFAULTS, OPTIONS, Settings

_USUAL_CROWD = 32
_WINDOW = 256
"""Rows that are queued ahead of the first unfinished one. Among them, those that start alike go together."""

_Task = tuple[Row, Result | None]
"""A row, and the result that it has from an earlier run."""


@dataclass
class Outcome:
    """In rows. These are the fields of `batch --json`."""

    rows: int
    kept: int = 0
    """From an earlier run."""
    answered: int = 0
    failed: int = 0


def run_batch(
    rows: Rows, results: Results, settings: Settings, reporter: Reporter, *, overwrite: bool
) -> Outcome:
    """Rows that failed before are tried again, as they may have been corrected."""
    outcome = Outcome(_survey(rows, reporter))
    settings = _with_sampling(settings, None if overwrite else results, reporter)
    made_with = fingerprint.of_settings(settings)
    context_size = cache(lambda: settings.ctx_size or main_context(settings, reporter))

    def is_due(result: Result | None) -> bool:
        """Whether there is none, or it failed, or it was cut short by a smaller context than this one."""
        if result and result.get("finish_reason") == "context":
            return bool(context_size() > result["prompt_tokens"] + result["generated_tokens"])
        return not result or "error" in result

    earlier, outcome.kept = (0, 0) if overwrite else _check_earlier(rows, results, made_with, is_due)
    if not (left := outcome.rows - outcome.kept):
        return outcome
    with (
        Engine.from_settings(settings, reporter, crowd=min(left, _USUAL_CROWD)) as engine,
        reporter.progress(f"Answering {left:,} of {outcome.rows:,} prompts") as advance,
    ):

        def answered(tasks: Iterable[_Task]) -> Iterator[Result]:
            for row, before, new in _in_order(engine, tasks, is_due):
                if new:
                    outcome.failed += "error" in new
                    outcome.answered += "error" not in new
                    advance(outcome.answered + outcome.failed, left)
                if before and "error" not in before and new and "error" in new:
                    reporter.note(f"{new['error']} Its earlier answer is kept.")
                elif new:
                    before = {"id": row.id, **new, "fingerprint": str(fingerprint.of_row(row, made_with))}
                assert before
                yield before

        advance(0, left)
        if earlier > outcome.kept:
            results.replace(
                answered((row, result) for result, row in zip(results.read(), rows, strict=False))
            )
        results.tidy()
        for result in answered((row, None) for row in islice(rows, earlier, None)):
            results.append(result)
    return outcome


def _with_sampling(settings: Settings, results: Results | None, reporter: Reporter) -> Settings:
    """With the model's own sampling defaults, unless the batch was begun on draftline's: it goes on as it
    began.
    """
    made_with = (
        (result["fingerprint"].split(":")[1:2] for result in results.read() if "error" not in result)
        if results
        else iter(())
    )
    if next(made_with, None) != [fingerprint.of_settings(settings)]:
        main = find_pair(settings, reporter, with_draft=False).pair(reporter).main
        settings = settings.with_defaults(sampling_defaults(main))
    return replace(settings, chosen=frozenset(MODEL_DEFAULTS))


def _in_order(
    engine: Engine, tasks: Iterable[_Task], is_due: Callable[[Result | None], bool]
) -> Iterator[tuple[Row, Result | None, Result | None]]:
    """Each task, and its new result if it is due.

    They are answered together, and come out as they went in.
    """
    queued: deque[tuple[_Task, Answer | Result | None]] = deque()

    def first() -> tuple[Row, Result | None, Result | None]:
        (row, before), started = queued.popleft()
        return row, before, _finished(row, started) if isinstance(started, Answer) else started

    for row, before in tasks:
        queued.append(((row, before), _started(engine, row) if is_due(before) else None))
        # One that is ready is not held back while the window fills.
        while queued and (len(queued) > _WINDOW or getattr(queued[0][1], "has_ended", True)):
            yield first()
    while queued:
        yield first()


def _survey(rows: Rows, reporter: Reporter) -> int:
    """Count them. A flaw in the file as a whole shows now, and not hours in."""
    total, options, usable, first_error = 0, set(), False, ""
    for row in rows:
        total += 1
        options |= OPTIONS.keys() & {name.replace("-", "_") for name in row.other_keys}
        usable, first_error = usable or not row.error, first_error or row.error
    if not usable:
        raise InputError(f"The batch file has no usable prompt. {first_error or 'Write one a line.'}")
    if options:
        reporter.note(
            f"A row cannot set {', '.join(sorted(options))}: give that as an option, or in the profile."
        )
    return total


def _check_earlier(
    rows: Rows, results: Results, made_with: str, is_due: Callable[[Result], bool]
) -> tuple[int, int]:
    """How many results there are, and how many of them are answers."""
    earlier = answers = 0
    waiting = iter(rows)
    for earlier, result in enumerate(results.read(), 1):
        if (row := next(waiting, None)) is None:
            raise results.conflict("has more results than this input has prompts")
        if "error" in result:
            continue
        version, settings = [*result["fingerprint"].split(":"), ""][:2]
        expected = fingerprint.of_row(row, made_with)
        if version != expected.version:
            raise results.conflict("was written by a later draftline")
        if settings != expected.settings:
            raise results.conflict("was made with other settings")
        if not fingerprint.is_of_row(result["fingerprint"], row, made_with):
            raise results.conflict(f"was made from other input (result {earlier} is not for line {row.line})")
        answers += not is_due(result)
    return earlier, answers


def _started(engine: Engine, row: Row) -> Answer | Result:
    if row.error:
        return {"error": row.error}
    try:
        return engine.submit(
            row.prompt, **({} if row.system is None else {"system": row.system}), **row.options
        )
    except WorkerError:  # Every other row would fail too.
        raise
    except DraftlineError as error:
        return {"error": f"Line {row.line}: {error}"}


def _finished(row: Row, answer: Answer) -> Result:
    try:
        return answer.result().to_dict()
    except WorkerError:  # Every other row would fail too.
        raise
    except DraftlineError as error:
        return {"error": f"Line {row.line}: {error}"}
