"""Reads a benchmark's prompts: the built-in ones, or a file's."""

import tomllib
from pathlib import Path
from typing import NamedTuple

from draftline.batch.rows import open_rows
from draftline.errors import InputError


class Case(NamedTuple):
    prompt: str
    kind: str = ""


def built_in() -> list[Case]:
    table = tomllib.loads(Path(__file__).with_name("prompts.toml").read_text(encoding="utf-8"))
    return [Case(prompt.strip(), kind) for kind, prompt in table.items()]


def read_prompts(path: Path, encoding: str | None = None) -> list[Case]:
    """Read prompts from any format that `batch` reads. If a row has several turns, the first is taken."""
    cases = []
    with open_rows(path, role="prompt file", encoding=encoding) as rows:
        for row in rows:
            if row.error or not (isinstance(row.prompt, str) and row.prompt.strip()):
                raise InputError(
                    f"In {path}: {row.error or f'Line {row.line} has no prompt as text: give it one.'}"
                )
            named = {name.strip().lower(): value for name, value in (row.record.fields if row.record else ())}
            cases.append(Case(row.prompt, str(named.get("category") or "")))
    if not cases:
        raise InputError(f"The prompt file {path} is empty: write one prompt a line.")
    return cases
