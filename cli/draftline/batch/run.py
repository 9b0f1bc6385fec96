"""Answer the rows that have no result yet."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import count, islice

from draftline.batch import fingerprint
from draftline.batch.results import Result, Results
from draftline.batch.rows import Row, Rows
from draftline.engine import Engine
from draftline.errors import DraftlineError, InputError
from draftline.reporting import Reporter
from draftline.settings.schema import OPTIONS, Settings


@dataclass
class Outcome:
    """In rows. These are the fields of `batch --json`."""

    rows: int
    kept: int = 0
    """From an earlier run."""
    answered: int = 0
    failed: int = 0


def run_batch(
    rows: Rows,
    results: Results,
    settings: Settings,
    load: Callable[[], Engine],
    reporter: Reporter,
    *,
    overwrite: bool,
) -> Outcome:
    """Rows that failed before are tried again, as they may have been corrected."""
    outcome, made_with = Outcome(_survey(rows, reporter)), fingerprint.of_settings(settings)
    earlier, outcome.kept = (0, 0) if overwrite else _check_earlier(rows, results, made_with, settings)
    if not (left := outcome.rows - outcome.kept):
        return outcome
    with load() as engine, reporter.progress(f"Answering {left:,} of {outcome.rows:,} prompts") as advance:
        done = count(1)

        def answer(row: Row) -> Result:
            result = _answer(engine, row)
            if "error" in result:
                outcome.failed += 1
            else:
                outcome.answered += 1
            advance(next(done), left)
            return {"id": row.id, **result, "fingerprint": str(fingerprint.of_row(row, made_with))}

        advance(0, left)
        if earlier > outcome.kept:
            pairs = zip(results.read(), rows, strict=False)
            results.replace(answer(row) if _is_due(result, settings) else result for result, row in pairs)
        results.tidy()
        for row in islice(rows, earlier, None):
            results.append(answer(row))
    return outcome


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


def _check_earlier(rows: Rows, results: Results, made_with: str, now: Settings) -> tuple[int, int]:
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
        if result["fingerprint"] != str(expected):
            raise results.conflict(f"was made from other input (result {earlier} is not for line {row.line})")
        answers += not _is_due(result, now)
    return earlier, answers


def _is_due(result: Result, settings: Settings) -> bool:
    """Whether it failed, or was cut short by a context that may now be larger."""
    if result.get("finish_reason") != "context" or settings.ctx_size is None:
        return "error" in result
    return bool(settings.ctx_size != result["prompt_tokens"] + result["generated_tokens"])


def _answer(engine: Engine, row: Row) -> Result:
    if row.error:
        return {"error": row.error}
    try:
        return engine.generate(row.prompt, **({} if row.system is None else {"system": row.system})).to_dict()
    except DraftlineError as error:
        return {"error": f"Line {row.line}: {error}"}
