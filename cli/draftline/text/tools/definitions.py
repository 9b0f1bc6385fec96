"""Reads the tools that a request offers, and works out which of them the model may call."""

import json
import re
from functools import lru_cache
from typing import Any, NamedTuple

from draftline.errors import InputError, brief
from draftline.text.tools.formats import CallFormat
from draftline.text.tools.outline import outline

MOST_TOOLS = 512
_NAME = re.compile(r"[A-Za-z0-9_.:/-]{1,128}")


class Tool(NamedTuple):
    name: str
    description: str
    parameters: str
    """A JSON Schema."""

    @property
    def subject(self) -> str:
        """What an error calls its schema."""
        return f"The schema of the tool {self.name}"

    def for_template(self, form: CallFormat | None = None) -> dict[str, Any]:
        """Returns the tool in OpenAI's shape, with every key that some template takes for granted."""
        parameters = {"type": "object", "properties": {}} | json.loads(self.parameters)
        if form and form.outlines_schemas:
            parameters = outline(parameters)
        function = {"name": self.name, "description": self.description, "parameters": parameters}
        return {"type": "function", "function": function}


class Offer(NamedTuple):
    tools: tuple[Tool, ...]
    """The tools that the model is told about. It may call only those in `callable`."""
    callable: tuple[Tool, ...]
    is_required: bool
    is_parallel: bool


def offer_of(tools: tuple[Tool, ...], choice: str, *, parallel: bool, is_begun: bool) -> Offer | None:
    """`choice` is auto, none, required, a tool's name, or auto or required with names, as in `auto a,b`.

    Once a conversation `is_begun`, the tools stay in its prompt even under none, so the cache still serves.
    """
    if choice == "none" or (choice == "auto" and not tools):
        return Offer(tools, (), False, False) if tools and is_begun else None
    if not tools:
        raise InputError(
            f"tool_choice is {choice[:100]}, but there are no tools: give some, or leave it out."
        )
    mode, _, listed = choice.partition(" ")
    is_mode = mode in ("auto", "required")
    names = {name.strip() for name in listed.split(",") if name.strip()} if is_mode else {choice}
    if unknown := names - {tool.name for tool in tools}:
        known = ", ".join(tool.name for tool in tools[:20])
        raise InputError(
            f"tool_choice names {min(unknown)[:100]}, which is no tool: use auto, none, required, {known}."
        )
    named = tuple(tool for tool in tools if tool.name in names)
    return Offer(tools, named or tools, demands_a_call(choice), parallel and is_mode)


def demands_a_call(choice: str) -> bool:
    return choice.partition(" ")[0] not in ("auto", "none")


@lru_cache(maxsize=4)
def read_tools(text: str, subject: str) -> tuple[Tool, ...]:
    """Reads tools from JSON in OpenAI's, Anthropic's or MCP's shape. `subject` names it in errors."""
    try:
        given = json.loads(text)
        json.dumps(given, ensure_ascii=False, allow_nan=False).encode()
    except (ValueError, RecursionError) as error:
        raise InputError(f"{subject} is not valid JSON ({brief(error)}): correct it.") from None
    given = given.get("tools", [given]) if isinstance(given, dict) else given
    if not isinstance(given, list) or len(given) > MOST_TOOLS:
        raise InputError(f"{subject} must be a list of at most {MOST_TOOLS} tools: correct it.")
    tools = tuple(_tool(one, f"{subject}, at tools[{at}],") for at, one in enumerate(given))
    if len({tool.name for tool in tools}) < len(tools):
        raise InputError(f"{subject} has two tools with one name: rename one.")
    return tools


def _tool(given: Any, subject: str) -> Tool:
    if (
        isinstance(given, dict)
        and given.get("type") not in (None, "function")
        and "input_schema" not in given
    ):
        raise InputError(f"{subject} has the type {str(given['type'])[:60]}: only functions can be called.")
    given = given.get("function", given) if isinstance(given, dict) else None
    if not (isinstance(given, dict) and isinstance(name := given.get("name"), str) and _NAME.fullmatch(name)):
        raise InputError(
            f"{subject} has no usable name: use up to 128 letters, digits, dashes or underscores."
        )
    description = given.get("description") or ""
    schemas = (given.get(key) for key in ("parameters", "input_schema", "inputSchema"))
    schema = next(filter(None, schemas), {"properties": {}, "additionalProperties": False})
    if not (isinstance(description, str) and isinstance(schema, dict)):
        raise InputError(
            f"{subject} is malformed: give its description as text and its parameters as a schema."
        )
    schema = {keyword: value for keyword, value in schema.items() if value is not None}
    if schema.get("properties") == {} and schema.keys() <= {"type", "properties", "required", "title"}:
        schema["additionalProperties"] = False  # That is how a function without arguments is written.
    return Tool(name, description, json.dumps(schema))
