"""Reads and checks `--grammar`, `--json-schema` and `--tools`."""

from typing import TYPE_CHECKING

from draftline.errors import InputError
from draftline.settings.schema import Settings
from draftline.structured.gbnf import Grammar, read_gbnf
from draftline.text.files import read_setting, subject_of
from draftline.text.tools.definitions import Offer, offer_of, read_tools

if TYPE_CHECKING:
    from draftline.structured.schema.compiler import CompiledSchema


def read_grammar(settings: Settings) -> "Grammar | CompiledSchema | None":
    if schema := settings.json_schema:
        from draftline.structured.schema.compiler import compile_schema  # Slow to import.

        text = read_setting(schema, "JSON schema", settings.encoding)
        return compile_schema(text, subject_of(schema, "JSON schema"))
    if (grammar := settings.grammar) is None:
        return None
    if (text := read_setting(grammar, "grammar", settings.encoding)).lstrip().startswith("{"):
        raise InputError(f"{subject_of(grammar, 'grammar')} looks like JSON: give it with --json-schema.")
    return read_gbnf(text, subject_of(grammar, "grammar"))


def read_offer(settings: Settings, *, is_begun: bool = False) -> Offer | None:
    tools, role = settings.tools, "list of tools"
    listed = (
        read_tools(read_setting(tools, role, settings.encoding), subject_of(tools, role)) if tools else ()
    )
    if offer := offer_of(
        listed, settings.tool_choice, parallel=settings.parallel_tool_calls, is_begun=is_begun
    ):
        from draftline.structured.schema.document import read_schema  # Slow to import.

        for tool in offer.callable:  # An oversized one is refused before the prompt is rendered.
            read_schema(tool.parameters, tool.subject, is_bare=True)
    return offer
