"""Rewrites a tool's schema for the templates of gpt-oss and Gemma 4, which print it keyword by keyword.

Those know a `type` for each value, but no `$ref`, `anyOf` or `const`. Calls are still held to the original.
"""

import json
from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from operator import getitem
from typing import Any

_MOST_GROWTH = 4
"""Following references may add this many times the schema's own size."""
_TYPES: dict[type, str] = {str: "string", bool: "boolean", int: "integer", float: "number"}
_UNIONS = ("anyOf", "oneOf")


def outline(schema: dict[str, Any]) -> dict[str, Any]:
    return _Outliner(schema).of(schema, ("#",))


class _Outliner:
    def __init__(self, root: dict[str, Any]) -> None:
        self._root, self._room = root, _MOST_GROWTH * len(json.dumps(root))

    def of(self, given: object, above: tuple[str, ...]) -> dict[str, Any]:
        """`above` has the references that led here. One that comes again is not followed."""
        schema = dict(given) if isinstance(given, dict) else {}
        if isinstance(properties := schema.get("properties"), dict):
            schema["properties"] = {name: self.of(one, above) for name, one in properties.items()}
        if "items" in schema:
            schema["items"] = self.of(schema["items"], above)
        for part in [*self._parts(schema, above)]:
            schema = part | schema | _both(part, schema, "properties") | _both(part, schema, "required")
        if "const" in schema:
            schema["enum"] = [schema.pop("const")]
        if schema.get("enum") and not isinstance(schema.get("default", ""), str):
            schema["default"] = json.dumps(schema["default"])
        kinds = schema.get("type") or _implied_types(schema)
        if isinstance(kinds, list):
            schema |= {"nullable": True} if "null" in kinds else {}
            kinds = " or ".join(str(kind) for kind in kinds if kind != "null")
        return schema | {"type": kinds or "any"}

    def _parts(self, schema: dict[str, Any], above: tuple[str, ...]) -> Iterator[dict[str, Any]]:
        """Takes out the keywords that the templates lack, and yields what stands in for each."""
        if isinstance(reference := schema.pop("$ref", None), str):
            target: object = {"type": "object"}
            if reference not in above and self._room > 0:
                with suppress(LookupError, TypeError):
                    target = reduce(getitem, reference.split("/")[1:], self._root)
                self._room -= len(json.dumps(target))
            yield self.of(target, (*above, reference))
        for keyword in ("allOf", *_UNIONS):
            if not isinstance(listed := schema.pop(keyword, None), list):
                continue
            branches = [self.of(one, above) for one in listed]
            yield from branches if keyword == "allOf" else _united(branches)


def _united(branches: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    if len(others := [one for one in branches if one["type"] != "null"]) < len(branches):
        yield {"nullable": True}
    if len(others) > 1:
        yield {"type": [*dict.fromkeys(str(one["type"]) for one in others)]}
        if all(isinstance(one.get("enum"), list) for one in others):
            yield {"enum": [value for one in others for value in one["enum"]]}
        yield from ({"properties": one["properties"]} for one in others if "properties" in one)
    else:
        yield from others


def _both(first: dict[str, Any], second: dict[str, Any], keyword: str) -> dict[str, Any]:
    match first.get(keyword), second.get(keyword):
        case dict(one), dict(other):
            return {keyword: one | other}
        case list(one), list(other):
            return {keyword: one + [name for name in other if name not in one]}
    return {}


def _implied_types(schema: dict[str, Any]) -> list[str]:
    if isinstance(values := schema.get("enum"), list):
        return [*dict.fromkeys("null" if one is None else _TYPES.get(type(one), "any") for one in values)]
    return ["object"] if "properties" in schema else ["array"] if "items" in schema else []
