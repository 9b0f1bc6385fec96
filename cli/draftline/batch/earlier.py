"""What a rerun makes of the results that are there already."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

from draftline.batch import fingerprint
from draftline.batch.results import Result, Results
from draftline.batch.rows import Row, Rows
from draftline.models.sampling_defaults import sampling_defaults
from draftline.placement.loading import main_context
from draftline.placement.pair import find_pair
from draftline.reporting import Reporter
from draftline.settings import profiles
from draftline.settings.schema import MODEL_DEFAULTS, Settings


class Earlier:
    """The results of an earlier run of this batch. `results` is None if they are to be dropped."""

    def __init__(self, results: Results | None, given: Settings, reporter: Reporter) -> None:
        self._results, self._reporter = results, reporter
        # A batch that was begun before a default changed goes on as it began.
        for settings in _as_they_once_were(given) if any(self._answers()) else ():
            self._limits = self._limits_used(settings)
            if _digest_of(next(self._answers())) in self._limits:
                break
        else:
            main = find_pair(given, reporter, with_draft=False).pair(reporter).main
            settings = given.with_defaults(sampling_defaults(main))
            self._limits = self._limits_used(settings)
        self.settings = replace(settings, chosen=frozenset(MODEL_DEFAULTS))
        """The settings with which the batch goes on."""
        self.made_with = fingerprint.of_settings(self.settings)

    def check(self, rows: Rows) -> tuple[int, int]:
        """Returns how many results there are, and how many can stay. Raises if they are another batch's."""
        results, waiting = self._results, iter(rows)
        count = kept = 0
        for count, result in enumerate(results.read() if results else (), 1):
            assert results
            if (row := next(waiting, None)) is None:
                raise results.conflict("has more results than this input has prompts")
            if "error" in result:
                continue
            if result["fingerprint"].partition(":")[0] != str(fingerprint.VERSION):
                raise results.conflict("was written by a later draftline")
            if _digest_of(result) not in self._limits:
                raise results.conflict("was made with other settings")
            if not fingerprint.is_of_row(result, row):
                raise results.conflict(
                    f"was made from other input (result {count} is not for line {row.line})"
                )
            kept += not self.is_due(row, result)
        return count, kept

    def is_due(self, row: Row, result: Result | None) -> bool:
        """Whether there is no result, or it failed, or it was cut short and there is now more room."""
        if not result or "error" in result:
            return True
        if result.get("finish_reason") == "context":
            return bool(self._context_size > result["prompt_tokens"] + result["generated_tokens"])
        is_raised = "max_tokens" not in row.options and _digest_of(result) != self.made_with
        return is_raised and result.get("finish_reason") == "length"

    def stamped(self, result: Result, *, is_new: bool) -> Result:
        """Adds the `max_tokens` that a result was made with, so that a rerun with more can recognise it.

        A kept result stays exactly as it is unless the limit has been raised.
        """
        if "error" in result or (not is_new and _digest_of(result) == self.made_with):
            return result
        limit = self._limits.get(_digest_of(result))
        return result if limit is None else result | {"max_tokens": limit}

    @cached_property
    def _context_size(self) -> int:
        return self.settings.ctx_size or main_context(self.settings, self._reporter)

    def _answers(self) -> Iterator[Result]:
        return (result for result in (self._results.read() if self._results else ()) if "error" not in result)

    def _limits_used(self, settings: Settings) -> dict[str, int | None]:
        """Maps the digests of these settings, with their own `max_tokens` or a lower one, to that limit."""
        own = settings.max_tokens
        found, tried = {fingerprint.of_settings(settings): own}, set()
        for result in self._answers():
            was_cut = result.get("finish_reason") == "length"
            limit = result.get("max_tokens", result.get("generated_tokens") if was_cut else None)
            is_lower = isinstance(limit, int) and (own is None or limit < own)
            if is_lower and limit not in tried and _digest_of(result) not in found:
                tried.add(limit)
                found[fingerprint.of_settings(replace(settings, max_tokens=limit))] = limit
        return found


def _digest_of(result: Result) -> str:
    return str([*result["fingerprint"].split(":"), ""][1])


def _as_they_once_were(settings: Settings) -> Iterator[Settings]:
    """Yields what the first release made of the same options.

    It had neither the model's own sampling defaults nor the grammar of `commit-message`.
    """
    yield settings
    if settings.grammar and settings.grammar == profiles.bundled("commit-message").layer.get("grammar"):
        yield replace(settings, grammar=None)
