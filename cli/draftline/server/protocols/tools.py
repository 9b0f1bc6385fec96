"""Reads a request's tools, and its choice among them."""

import json
from collections.abc import Callable, Iterable
from typing import Any

from draftline.server.limits import check_count
from draftline.server.protocols.fields import Fields
from draftline.text.files import Text, read_setting
from draftline.text.tools.definitions import MOST_TOOLS, read_tools


def offer(fields: Fields, tools: list[Any]) -> None:
    """Hosted tools, such as a web search, are passed over. So is what cannot be enforced of a lax schema."""
    from draftline.structured.schema.loosening import loosened  # Slow to import.

    check_count(len(tools), MOST_TOOLS, "tools", "tools")
    kept = []
    for tool in tools:
        kind = tool.get("type") if isinstance(tool, dict) and "input_schema" not in tool else None
        if kind in (None, "function", "custom"):
            kept.append(tool)
        else:
            fields.pass_over(f"tools: {kind}")
    text = read_setting(Text(json.dumps(kept)), "list of tools", None)
    for at, tool in enumerate(read_tools(text, "The list of tools")):
        is_strict = kept[at].get("function", kept[at]).get("strict")
        if not is_strict and (schema := loosened(tool)):
            kept[at] = {"name": tool.name, "description": tool.description, "parameters": json.loads(schema)}
            fields.pass_over(f"tools: part of the schema of {tool.name}")
    fields.set_json("tools", kept)


def read_openai_tools(fields: Fields, flatten: Callable[[list[Any]], Iterable[object]] = iter) -> None:
    if "tools" in fields:
        offer(fields, [*flatten(fields.get("tools", list))])
    fields.option("parallel_tool_calls")
    if fields.has_text("tool_choice"):
        fields.options["tool_choice"] = fields.choice("tool_choice", ("auto", "none", "required"))
    elif "tool_choice" in fields:
        choice = fields.inner("tool_choice")
        if choice.choice("type", ("function", "custom", "allowed_tools")) != "allowed_tools":
            fields.options["tool_choice"] = _name_in(choice)
            return
        allowed = choice.inner("allowed_tools") if "allowed_tools" in choice else choice
        mode = allowed.choice("mode", ("auto", "required"), "auto")
        names = ",".join(_name_in(one) for one in allowed.each("tools") if "name" in one or "function" in one)
        fields.options["tool_choice"] = f"{mode} {names}" if names else "none"


def _name_in(tool: Fields) -> str:
    return (tool.inner("function") if "function" in tool else tool).get("name", str)
