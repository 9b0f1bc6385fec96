"""Read `--grammar` or `--json-schema`."""

from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from draftline.errors import InputError
from draftline.text.files import read_setting


class Grammar(NamedTuple):
    gbnf: str
    subject: str
    """What an error calls it."""


def read_grammar(grammar: Path | None, json_schema: Path | None) -> Grammar | None:
    if json_schema:
        return _converted(read_setting(json_schema, "JSON schema"), f"The JSON schema {json_schema}")
    if grammar is None:
        return None
    if (text := read_setting(grammar, "grammar")).lstrip().startswith("{"):
        raise InputError(f"The grammar {grammar} looks like JSON: give it with --json-schema.")
    return Grammar(text, f"The grammar {grammar}")


@lru_cache(maxsize=4)
def _converted(schema: str, subject: str) -> Grammar:
    from draftline.text.schema.convert import to_grammar  # Slow to import.

    return Grammar(to_grammar(schema, subject), subject)
