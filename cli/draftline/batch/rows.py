"""Turns a batch file's records into rows, each with its id, prompt and options."""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from draftline.batch.reader import Record, listed, read_records
from draftline.batch.shapes import OF_TOOLS, Asked, Values, shape_of, tool_options
from draftline.batch.source import opened_copy
from draftline.engine.request import Completion
from draftline.errors import InputError
from draftline.reporting import Reporter
from draftline.text.files import COMPRESSIONS, unless_unicode
from draftline.text.wrapping import INPUT, filled, names_in

_KEYS = ("id", "prompt", "messages", "system", *OF_TOOLS)
_IDS = ("id", "custom_id", "question_id")
_SYSTEM = re.compile("^system[ _-]?(prompt|message)$")


@dataclass(frozen=True)
class Row:
    id: str | float
    line: int
    prompt: Any = None
    """Text, messages or a completion, which the engine checks."""
    system: str | None = None
    error: str = ""
    other_keys: tuple[str, ...] = ()
    options: Mapping[str, object] = field(default_factory=dict)
    later_turns: tuple[str, ...] = ()
    guess: str = ""
    """See `Asked` for `options`, `later_turns` and `guess`."""
    record: Record | None = field(default=None, compare=False)
    plain: tuple[object, ...] = field(default=(), compare=False)
    """Its id, prompt and system prompt under those very keys. The first release read nothing else."""

    @property
    def system_key(self) -> str:
        """The column or key of its own system prompt, as the file spells it."""
        names = (name for name, _ in self.record.fields) if self.record and self.system is not None else ()
        return next((name for name in names if _key(name) == "system"), "")


@dataclass
class Rows:
    """Each iteration reads the file from its start. The prompts are in `column`, if that is given."""

    _read: Callable[[str | None, Sequence[str]], Iterator[Record]]
    """Yields the records, given the columns by which a header is known."""
    column: str | None
    _template: str

    def __iter__(self) -> Iterator[Row]:
        filled_in = self.filled_in
        return (self._row(number, record, filled_in) for number, record in enumerate(self._records(), 1))

    @cached_property
    def filled_in(self) -> list[str]:
        """The names in the template that are columns of the file."""
        if not (wanted := self._names):
            return []
        found = {name.strip().lower() for record in self._records() for name, _ in record.cells} & {*wanted}
        return [name for name in wanted if name in found]

    @property
    def not_filled_in(self) -> list[str]:
        return [name for name in self._names if name not in self.filled_in]

    @property
    def _names(self) -> list[str]:
        return [name for name in names_in(self._template) if name != "input"]

    def _records(self) -> Iterator[Record]:
        return self._read(self.column, self._names)

    def _row(self, number: int, record: Record, filled_in: list[str]) -> Row:
        named = [(_key(name), value) for name, value in record.fields if value is not None]
        values: Values = dict(named)
        # Released versions number the rows that have a prompt and no `id`.
        has_prompt = not self.column and not values.keys().isdisjoint(("prompt", "messages"))
        given = next((values[key] for key in (_IDS[:1] if has_prompt else _IDS) if key in values), number)
        system = None if "system" in (self.column, *filled_in) else values.get("system")
        usable = isinstance(given, str | int) or (isinstance(given, float) and math.isfinite(given))
        row = Row(given if usable else number, record.line, record=record)
        keys = [name for name, _ in named if name in (*_KEYS, self.column)]
        problems = {
            record.problem: bool(record.problem),
            "has a key twice: keep one": len({*keys}) < len(keys),
            "has an id that is neither text nor a number: change it": not usable,
            "has both a prompt and messages: keep one": not self.column
            and {"prompt", "messages"} <= values.keys(),
            "has a system prompt that is not text: put it in quotes": not isinstance(system, str | None),
        }
        if problem := next((problem for problem, found in problems.items() if found), None):
            return replace(row, error=f"Line {record.line} {problem}.")
        try:
            asked = self._wrapped(values, record, filled_in) if filled_in else self._asked(values)
            own = {name: value for name, value in values.items() if name not in (self.column, *filled_in)}
            options = {**tool_options(own), **asked.options} if asked else {}
        except InputError as error:
            return replace(row, error=f"Line {record.line}: {error}")
        if asked is None:
            return replace(row, error=f"Line {record.line} {self._lack(record)}.")
        return replace(
            row,
            **asked._replace(options=options)._asdict(),
            system=system,
            other_keys=tuple(name for name in values if name not in (*_KEYS, self.column, *filled_in)),
            plain=(row.id, values.get("prompt", values.get("messages")), system) if has_prompt else (),
        )

    def _asked(self, values: Values) -> Asked | None:
        if self.column:
            value = values.get(self.column)
            return None if value is None else Asked(value if isinstance(value, list) else _as_text(value))
        if (prompt := values.get("prompt", values.get("messages"))) is not None:
            return Asked(prompt)
        return shape(values) if (shape := shape_of(values)) else None

    def _wrapped(self, values: Values, record: Record, filled_in: list[str]) -> Asked | None:
        """Returns the prompt with the template filled in, so that the engine does not apply it again."""
        cells = {name.strip().lower(): "" for name, _ in record.cells}
        cells |= {name.strip().lower(): _as_text(value) for name, value in record.fields if value is not None}
        if missing := [name for name in filled_in if name not in cells]:
            raise InputError(f"It has no {missing[0]} for the template: add that key.")
        texts = {name: cells[name] for name in filled_in}
        is_input_a_column = (
            "input" in cells and not self.column and values.keys().isdisjoint(("prompt", "messages"))
        )
        if self.column and INPUT not in self._template and self.column not in filled_in:
            raise InputError(f"The template leaves out the column {self.column}: add {INPUT} to it.")
        if INPUT not in self._template or is_input_a_column:
            return Asked(
                filled(self._template, texts | {"input": cells.get("input", "")}), {"prompt_template": None}
            )
        if (asked := self._asked(values)) is None:
            return None
        if isinstance(asked.prompt, str) and not asked.later_turns:
            prompt, template = filled(self._template, texts | {"input": asked.prompt}), None
        else:
            prompt, template = (
                asked.prompt,
                None if isinstance(asked.prompt, Completion) else filled(self._template, texts),
            )
        return asked._replace(prompt=prompt, options={**asked.options, "prompt_template": template})

    def _lack(self, record: Record) -> str:
        wanted, keys = self.column or "prompt", [name for name, _ in record.cells if name]
        if wanted in (name.strip().lower() for name in keys) or not keys:
            return f"has no {wanted}: add one" + ", or messages" * (not self.column)
        return f"has no {wanted}, only {listed(keys)}: name the right one with --column"


@contextmanager
def open_rows(
    path: Path,
    column: str | None = None,
    template: str | None = None,
    role: str = "batch file",
    *,
    encoding: str | None = None,
    sheet: str | None = None,
    reporter: Reporter | None = None,
) -> Iterator[Rows]:
    subject, column = f"The {role} {path}", column and column.strip().lower()
    suffix = (path.with_suffix("") if path.suffix.lower() in COMPRESSIONS else path).suffix.lower()
    with opened_copy(path, role) as copy:
        stream = copy.reader()
        if (start := stream.read(4)) == b"PK\x03\x04":
            from draftline.batch.workbook import opened_sheet  # Slow to import.

            with opened_sheet(copy.whole(), subject, sheet, reporter or Reporter()) as read:
                yield Rows(read, column, template or "")
            return
        if start == b"\xd0\xcf\x11\xe0":
            raise InputError(f"{subject} is an old .xls file, or has a password: save it as a plain .xlsx.")
        if sheet is not None:
            raise InputError(f"{subject} is not an .xlsx workbook, so it has no sheets: leave out --sheet.")
        encoding = unless_unicode(copy.reader(), subject, encoding)
        yield Rows(partial(read_records, copy.reader, suffix, subject, encoding), column, template or "")


def _key(name: str) -> str:
    return _SYSTEM.sub("system", name.strip().lower())


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
