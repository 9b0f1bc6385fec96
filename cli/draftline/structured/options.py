"""Read `--grammar`, `--json-schema` and `--tools`."""

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from draftline.errors import InputError
from draftline.text.files import Text, read_setting
from draftline.text.tools.definitions import Offer, offer_of, read_tools

if TYPE_CHECKING:
    from draftline.structured.schema.language import Language

Source = Path | Text | None


class Grammar(NamedTuple):
    gbnf: str
    subject: str
    """What an error calls it."""


def read_grammar(grammar: Source, json_schema: Source) -> "Grammar | Language | None":
    if json_schema:
        from draftline.structured.schema.language import language_of  # Slow to import.

        return language_of(read_setting(json_schema, "JSON schema"), _subject(json_schema, "JSON schema"))
    if grammar is None:
        return None
    if (text := read_setting(grammar, "grammar")).lstrip().startswith("{"):
        raise InputError(f"{_subject(grammar, 'grammar')} looks like JSON: give it with --json-schema.")
    return Grammar(text, _subject(grammar, "grammar"))


def read_offer(tools: Source, choice: str, *, parallel: bool) -> Offer | None:
    listed = (
        read_tools(read_setting(tools, "list of tools"), _subject(tools, "list of tools")) if tools else ()
    )
    return offer_of(listed, choice, parallel=parallel)


def _subject(source: Path | Text, role: str) -> str:
    return f"The {role}" if isinstance(source, Text) else f"The {role} {source}"
