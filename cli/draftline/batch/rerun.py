"""Decides which stored answers a rerun may keep, from the settings that they were made with."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

from draftline.batch import fingerprint
from draftline.batch.results import Result, ResultFile
from draftline.batch.rows import Row
from draftline.models.sampling_defaults import sampling_defaults
from draftline.placement.loading import main_context
from draftline.placement.pair import find_main
from draftline.reporting import Reporter
from draftline.settings import profiles
from draftline.settings.schema import MODEL_DEFAULTS, Settings


class Rerun:
    """Raises if the answers in `files` were made with other settings."""

    def __init__(self, files: Sequence[ResultFile], given: Settings, reporter: Reporter) -> None:
        self._files, self._reporter = files, reporter
        # A batch that was begun before a default changed goes on as it began.
        for settings in _as_they_once_were(given) if any(self._answers()) else ():
            self._limits = self._limits_used(settings)
            if _digest_of(next(self._answers())) in self._limits:
                break
        else:
            main = find_main(given, reporter).main
            settings = given.with_defaults(sampling_defaults(main))
            self._limits = self._limits_used(settings)
        self.settings = replace(settings, chosen=frozenset(MODEL_DEFAULTS))
        """The settings with which the batch goes on."""
        self.made_with = fingerprint.of_settings(self.settings)
        for result in self._answers():
            if result["fingerprint"].partition(":")[0] != str(fingerprint.VERSION):
                raise files[0].conflict("was written by a later draftline")
            if not self.accepts(result):
                raise files[0].conflict("was made with other settings")

    def accepts(self, result: Result) -> bool:
        return "error" not in result and _digest_of(result) in self._limits

    def is_due(self, row: Row, result: Result | None) -> bool:
        """Whether there is no result, or it failed, or it was cut short and there is now more room."""
        if not result or "error" in result:
            return True
        if result.get("finish_reason") == "context":
            return bool(self._context_size > result["prompt_tokens"] + result["generated_tokens"])
        is_raised = "max_tokens" not in row.options and _digest_of(result) != self.made_with
        return is_raised and result.get("finish_reason") == "length"

    def stamped(self, row: Row, result: Result, *, is_new: bool = False) -> Result:
        """Returns a result as it is stored for `row`. A kept one changes only if its row or the limit has.

        It has the `max_tokens` that it was made with, so that a rerun with more can recognise it.
        """
        made_with = self.made_with if is_new else _digest_of(result)
        if is_new or "source" in result or result.get("id") != row.id:
            custom_id = dict(row.record.fields).get("custom_id") if row.record else None
            ids = {"id": row.id} | ({"custom_id": custom_id} if isinstance(custom_id, str | int) else {})
            marks = {"fingerprint": fingerprint.of_row(row, made_with), "source": fingerprint.source_of(row)}
            result = ids | {key: result[key] for key in result if key not in ("id", "custom_id")} | marks
        limit = self._limits.get(made_with)
        is_marked = limit is not None and "error" not in result and (is_new or made_with != self.made_with)
        return result | {"max_tokens": limit} if is_marked else result

    @cached_property
    def _context_size(self) -> int:
        return self.settings.ctx_size or main_context(self.settings, self._reporter)

    def _answers(self) -> Iterator[Result]:
        return (result for file in self._files for result in file if "error" not in result)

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
