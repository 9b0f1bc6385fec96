"""Reads a request's tools, and its choice among them."""

import json
from collections.abc import Callable, Iterable
from typing import Any

from draftline.server.limits import check_count
from draftline.server.protocols.fields import Fields
from draftline.text.files import Text, read_setting
from draftline.text.tools.definitions import MOST_TOOLS, read_tools

_CHARACTERS_A_TOKEN = 16


def offer(fields: Fields, tools: list[Any]) -> None:
    """Passes over the tools that are no functions, such as a hosted web search."""
    check_count(len(tools), MOST_TOOLS, "tools", "tools")
    kept = []
    for tool in tools:
        kind = tool.get("type") if isinstance(tool, dict) and "input_schema" not in tool else None
        if kind in (None, "function"):
            kept.append(tool)
        else:
            fields.pass_over(f"tools: {kind}")
    fields.set_json("tools", kept)


def loosen(fields: Fields, context_size: int) -> bool:
    """Leaves out what cannot be enforced of each tool that is not strict. Returns whether there was any."""
    from draftline.structured.schema.loosening import loosened  # Slow to import.

    given = fields.options.get("tools")
    text = read_setting(given, "list of tools", None) if isinstance(given, Text) else "[]"
    if len(text) > _CHARACTERS_A_TOKEN * context_size:  # They would not fit, and compiling them is slow.
        return False
    tools = json.loads(text)
    for at, tool in enumerate(read_tools(text, "The list of tools")):
        if not tools[at].get("function", tools[at]).get("strict") and (schema := loosened(tool)):
            tools[at] = {"name": tool.name, "description": tool.description, "parameters": json.loads(schema)}
            fields.pass_over(f"tools: part of the schema of {tool.name}")
    fields.set_json("tools", tools)
    return bool(tools != json.loads(text))


def _name_in(tool: Fields) -> str:
    return (tool.inner("function") if "function" in tool else tool).get("name", str)


def read_openai_tools(
    fields: Fields,
    flatten: Callable[[list[Any]], Iterable[object]] = iter,
    name_in: Callable[[Fields], str] = _name_in,
) -> None:
    if "tools" in fields:
        offer(fields, [*flatten(fields.get("tools", list))])
    fields.option("parallel_tool_calls")
    if fields.has_text("tool_choice"):
        fields.options["tool_choice"] = fields.choice("tool_choice", ("auto", "none", "required"))
    elif "tool_choice" in fields:
        choice = fields.inner("tool_choice")
        if choice.choice("type", ("function", "custom", "allowed_tools")) != "allowed_tools":
            fields.options["tool_choice"] = name_in(choice)
            return
        allowed = choice.inner("allowed_tools") if "allowed_tools" in choice else choice
        mode = allowed.choice("mode", ("auto", "required"), "auto")
        names = ",".join(name_in(one) for one in allowed.each("tools") if "name" in one or "function" in one)
        fields.options["tool_choice"] = f"{mode} {names}" if names else "none"
