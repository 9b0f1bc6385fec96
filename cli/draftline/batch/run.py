"""Runs a batch: it keeps the stored answers that still fit their rows, and asks for the others."""

from collections.abc import Iterator
from dataclasses import dataclass

from draftline.batch.answering import Answerer
from draftline.batch.matching import Matching
from draftline.batch.rerun import Rerun
from draftline.batch.results import Result, Results
from draftline.batch.rows import Row, Rows
from draftline.engine.engine import Engine
from draftline.placement.pair import with_draft_on_disk
from draftline.reporting import Reporter
from draftline.settings.resolve import note_no_draft
from draftline.settings.schema import Settings
from draftline.text.tools.definitions import demands_a_call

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


class Batch:
    """Making one checks the stored results against the rows. Nothing is written until `run`."""

    def __init__(
        self, rows: Rows, results: Results, settings: Settings, reporter: Reporter, *, overwrite: bool
    ) -> None:
        self._rows, self._results, self._reporter, self._overwrite = rows, results, reporter, overwrite
        current = [] if overwrite else [results.ordered, results.early]
        self._rerun = Rerun(current, settings, reporter)
        self.matching = Matching(results)
        answers = 0
        for file in (*current, results.replaced):
            for offset, result in file.entries():
                if self._rerun.accepts(result) and (answers or file in current):
                    self.matching.add(file, offset, result)
                    answers += file in current
        if answers:
            self.matching.match(rows)
        self.outcome, matched = Outcome(0), 0
        self.unusable = 0
        """How many answers to a schema, grammar or tool a limit has cut short."""
        for _, row, stored in self._with_results():
            self.outcome.rows += 1
            self.outcome.kept += not self._rerun.is_due(row, stored)
            matched += stored is not None
        if answers > 1 and not matched:
            raise results.ordered.conflict("was made from other input, as none of its answers fits a row")
        self._waiting = enumerate(rows, 1)
        """The rows after `_next`."""
        self._next = next(self._waiting, None)
        """The first row whose result is not in the ordered file yet."""
        self._can_append = overwrite or self._skip_written_rows()

    def run(self) -> Outcome:
        """Answers the rows that have no result yet. Failed rows are retried, as they may have been mended."""
        if self.outcome.kept < self.outcome.rows:
            self._answer(self.outcome.rows - self.outcome.kept)
        self._finish()
        for row, result in zip(self._rows, self._results.ordered, strict=True):
            if result.get("finish_reason", "stop") != "stop":
                asked = vars(self._rerun.settings) | dict(row.options)
                self.outcome.cut += 1
                calls = result.get("tool_calls") or demands_a_call(str(asked["tool_choice"]))
                self.unusable += bool(asked["json_schema"] or asked["grammar"] or calls)
        return self.outcome

    def _with_results(self) -> Iterator[tuple[int, Row, Result | None]]:
        return ((number, row, self.matching.result_of(number)) for number, row in enumerate(self._rows, 1))

    def _skip_written_rows(self) -> bool:
        """Returns whether the ordered file holds just the first rows' results, as they are to stay."""
        for offset, result in (file := self._results.ordered).entries():
            if not self._next or self.matching.row_at(file, offset) != self._next[0]:
                return False
            row = self._next[1]
            if self._rerun.is_due(row, result) or self._rerun.stamped(row, result) != result:
                return False
            self._next = next(self._waiting, None)
        return True

    def _answer(self, left: int) -> None:
        settings, outcome = with_draft_on_disk(self._rerun.settings, self._reporter), self.outcome
        with (
            Engine.from_settings(settings, self._reporter, batch_size=min(left, _BATCH_SIZE)) as engine,
            self._reporter.progress(f"Answering {left:,} of {outcome.rows:,} prompts") as advance,
        ):

            def keep(number: int, row: Row, new: Result) -> None:
                self._store(number, row, new)
                outcome.failed += "error" in new
                outcome.answered += "error" not in new
                advance(outcome.answered + outcome.failed, left)

            if self._overwrite:
                self._results.early.delete()
                self._results.replaced.delete()
                self._results.ordered.rewrite(())
            advance(0, left)
            due = ((n, row) for n, row, result in self._with_results() if self._rerun.is_due(row, result))
            Answerer(engine, keep).answer(due)
        note_no_draft(settings, self._reporter)

    def _store(self, number: int, row: Row, new: Result) -> None:
        if "error" in new and self.matching.result_of(number):
            self._reporter.note(f"{new['error']} Its earlier answer is kept.")
            return
        is_in_turn = self._can_append and self._next and self._next[0] == number
        file = self._results.ordered if is_in_turn else self._results.early
        offset = file.append(result := self._rerun.stamped(row, new, is_new=True))
        file.sync()
        self.matching.add(file, offset, result, number)
        if is_in_turn:
            self._next = next(self._waiting, None)
        self._append_in_order(is_last=False)

    def _append_in_order(self, *, is_last: bool) -> None:
        """Copies results to the ordered file, up to the first row that is still due."""
        while self._can_append and self._next and (result := self.matching.result_of(self._next[0])):
            if not (is_last or "error" in result) and self._rerun.is_due(self._next[1], result):
                return
            self._results.ordered.append(self._rerun.stamped(self._next[1], result))
            self._next = next(self._waiting, None)

    def _finish(self) -> None:
        """Puts every result in order. Each step leaves every answer in some file, should it be the last."""
        results, matching = self._results, self.matching
        is_any_back = any(matching.row_at(results.replaced, at) for at, _ in results.replaced.entries())
        moved = 0
        for file in (results.ordered, results.early):
            for result in matching.left_over(file):
                results.replaced.append(result)
                moved += 1
        results.replaced.sync()
        if self._can_append:
            self._append_in_order(is_last=True)
            results.ordered.sync()
        else:
            found = self._with_results()
            results.ordered.rewrite(self._rerun.stamped(row, result) for _, row, result in found if result)
        results.early.delete()
        if is_any_back:
            entries = results.replaced.entries()
            results.replaced.rewrite(one for at, one in entries if not matching.row_at(results.replaced, at))
            if not results.replaced.path.stat().st_size:
                results.replaced.delete()
        if moved:
            count = "1 earlier answer" if moved == 1 else f"{moved:,} earlier answers"
            self._reporter.note(f"Moved {count}, which no row uses any more, to {results.replaced.path}.")
