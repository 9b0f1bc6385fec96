"""Leaves out of a tool's schema what cannot be enforced, so that one odd tool does not fail every request."""

import json
from functools import lru_cache, reduce
from operator import getitem
from typing import Any

from draftline.errors import InputError
from draftline.structured.schema.compiler import compile_schema
from draftline.structured.schema.document import KEYWORDS, WITH_LIST, WITH_NAMED, WITH_ONE, TooLargeError
from draftline.text.tools.definitions import Tool

_WITH_NAMED = (*WITH_NAMED, "$defs", "definitions")
_PLAIN = {"type", "enum"}.union(*KEYWORDS.values())


@lru_cache(maxsize=512)
def loosened(tool: Tool) -> str | None:
    """Returns the looser schema, or None if the tool's own can be enforced. One past a limit raises."""
    if _compiles(tool.parameters, tool.subject):
        return None
    root = json.loads(tool.parameters)
    looser = _without_faults(root, root)
    if _compiles(text := json.dumps(looser), tool.subject):
        return text
    described = {
        name: {"description": one.get("description", "") if isinstance(one, dict) else ""}
        for name, one in looser.get("properties", {}).items()
    }
    return json.dumps({"type": "object", "properties": described})


def _without_faults(schema: Any, root: dict[str, Any]) -> Any:
    """Drops each keyword that fails by itself."""
    if not isinstance(schema, dict):
        return schema if isinstance(schema, bool) else {}
    kept: dict[str, Any] = {}
    for keyword, value in schema.items():
        if isinstance(value, list) and keyword in (*WITH_LIST, "items"):
            kept[keyword] = [_without_faults(one, root) for one in value]
        elif isinstance(value, dict) and keyword in _WITH_NAMED:
            kept[keyword] = {name: _without_faults(one, root) for name, one in value.items()}
        elif keyword in WITH_ONE:
            kept[keyword] = _without_faults(value, root)
        elif _can_stay(keyword, value, root):
            kept[keyword] = value
    return kept


def _can_stay(keyword: str, value: object, root: dict[str, Any]) -> bool:
    if keyword == "$ref":
        address, *steps = str(value).split("/")
        try:
            return address == "#" and isinstance(reduce(getitem, steps, root), dict)
        except (LookupError, TypeError):
            return False
    if keyword in (*WITH_LIST, *_WITH_NAMED):
        return False
    alone = {"properties": {"a": {keyword: value}}}
    return keyword not in _PLAIN or _compiles(json.dumps(alone), "A tool's schema")


def _compiles(text: str, subject: str) -> bool:
    try:
        return bool(compile_schema(text, subject, is_object=True))
    except TooLargeError:
        raise
    except InputError:
        return False
