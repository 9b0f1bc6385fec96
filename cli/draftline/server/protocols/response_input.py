"""Reads the tools and the input items of a request to `/v1/responses`."""

import json
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from draftline.server.limits import check_bytes
from draftline.server.problems import RefusedError
from draftline.server.protocols.blocks import Transcript
from draftline.server.protocols.content import text_in
from draftline.server.protocols.fields import Fields

_ROLES = ("user", "assistant", "system", "developer")
_ONE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class Named(NamedTuple):
    """A tool as its client knows it."""

    name: str
    namespace: str = ""
    is_custom: bool = False
    """If so, it takes one free text. The model is shown a function whose only argument is `input`."""


class ToolNames(dict[str, Named]):
    """Keyed by the name that the model sees. That includes the namespace if two tools have one name."""

    def flattened(self, tools: list[Any]) -> Iterable[object]:
        """Codex groups the tools of each MCP server in a namespace, and wants its name back with a call."""
        found: list[tuple[str, Any]] = []
        for at, tool in enumerate(tools):
            if isinstance(tool, dict) and tool.get("type") == "namespace":
                group = Fields(tool, f"tools[{at}]")
                found += [(group.get("name", str, ""), inner) for inner in group.get("tools", list)]
            else:
                found.append(("", tool))
        names = [Fields(tool, "tools").get("name", str, "") for _, tool in found]
        counts = Counter(names)
        for name, (namespace, tool) in zip(names, found, strict=True):
            shown = f"{namespace}__{name}" if namespace and counts[name] > 1 else name
            self[shown] = Named(name, namespace, is_custom := tool.get("type") == "custom")
            yield (_as_function(tool) if is_custom else tool) | ({"name": shown} if name else {})

    def shown(self, call: Fields) -> str:
        name = (call.inner("function") if "function" in call else call).get("name", str)
        return longer if (longer := f"{call.any('namespace')}__{name}") in self else name


def _as_function(tool: dict[str, Any]) -> dict[str, Any]:
    fields = Fields(tool, "tools")
    grammar = fields.inner("format").get("definition", str, "")
    rule = grammar and f"\n\nThe input must follow this grammar:\n{grammar}"
    return {
        "type": "function",
        "description": fields.get("description", str, "") + rule,
        "parameters": _ONE_TEXT,
    }


def read_input(
    fields: Fields, transcript: Transcript, names: ToolNames, find: Callable[[str], str | None]
) -> None:
    """`find` returns the JSON of an earlier response's item, given its id."""
    size = 0
    for at, item in enumerate(items := [*fields.each("input")], 1):
        kind = item.get("type", str, "message" if "role" in item or "id" not in item else "item_reference")
        if kind == "item_reference":
            if not (text := find(item.get("id", str))):
                fix = "send the item itself, as clients do with store set to false"
                raise RefusedError(
                    400, f"{item.path('id')} is not in memory any more: {fix}.", item.path("id")
                )
            check_bytes(size := size + len(text))
            item = Fields(json.loads(text), "input", fields)
            kind = item.get("type", str)
        _read_item(kind, item, transcript, names, is_last=at == len(items))


def _read_item(kind: str, item: Fields, transcript: Transcript, names: ToolNames, *, is_last: bool) -> None:
    match kind:
        case "message":
            role = item.choice("role", _ROLES)
            text = text_in(item.any("content"), item.path("content"), item, is_question=is_last)
            if role == "assistant":
                transcript.add(role, text)
            else:
                transcript.start(role, text)
        case "reasoning":
            if text := text_in(item.any("content", ""), item.path("content"), item):
                transcript.add("assistant", text, "reasoning_content")
        case "function_call":
            transcript.add_call(item.get("call_id", str), names.shown(item), item.get("arguments", str))
        case "custom_tool_call":
            transcript.add_call(
                item.get("call_id", str), names.shown(item), {"input": item.get("input", str)}
            )
        case "function_call_output" | "custom_tool_call_output":
            result = text_in(item.any("output"), item.path("output"), item)
            transcript.start("tool", result, tool_call_id=item.get("call_id", str))
        case _:
            item.pass_over(f"input: {kind}")
