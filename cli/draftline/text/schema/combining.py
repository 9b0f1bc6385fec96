"""Schemas that refer to others, or that must hold together."""

from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any
from urllib.parse import unquote

from draftline.text.schema.rules import UnsupportedError

Schema = dict[str, Any]

KEYWORDS = {
    "object": ("properties", "required", "additionalProperties"),
    "array": ("items", "prefixItems", "minItems", "maxItems"),
    "string": ("minLength", "maxLength", "pattern", "format"),
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
    "boolean": (),
    "null": (),
}
_ENFORCED = {"type", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"}.union(*KEYWORDS.values())
_REFUSED = {
    *("not", "if", "multipleOf", "uniqueItems", "contains", "patternProperties", "propertyNames"),
    *("minProperties", "maxProperties", "dependencies", "dependentRequired", "dependentSchemas"),
    *("unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"),
}
RESTRICTING = _ENFORCED | _REFUSED


def flattened(schema: Schema | bool, root: Schema | bool) -> Schema:
    """With `$ref` and `allOf` merged in, and without the keywords that only describe."""
    if schema is False:
        raise UnsupportedError("no value can satisfy it")
    given = {} if schema is True else schema
    for keyword in sorted(_REFUSED & given.keys()):
        if (keyword, given[keyword]) not in (("uniqueItems", False), ("minProperties", 0)):
            raise UnsupportedError(f"it has {keyword}")
    own = {keyword: value for keyword, value in given.items() if keyword in _ENFORCED}
    parts = [*own.pop("allOf", ()), *([_target(own.pop("$ref"), root)] if "$ref" in own else ())]
    for part in parts:
        own = merged(own, flattened(part, root))
    return own


def merged(first: Schema, second: Schema) -> Schema:
    for one, other in ((first, second), (second, first)):
        named = {*other.get("properties", ())} - {*one.get("properties", ())}
        if named and one.get("additionalProperties", True) is not True:
            raise UnsupportedError("it combines additionalProperties with another schema's properties")
        if "items" in one and "prefixItems" in other and "prefixItems" not in one:
            raise UnsupportedError("it combines items with another schema's prefixItems")
    both = first | second
    for keyword in first.keys() & second.keys():
        ours, theirs = first[keyword], second[keyword]
        if keyword == "required":
            both[keyword] = list(dict.fromkeys([*ours, *theirs]))
        elif keyword == "properties":
            twice = ours.keys() & theirs.keys()
            both[keyword] = ours | theirs | {name: {"allOf": [ours[name], theirs[name]]} for name in twice}
        elif keyword == "type":
            both[keyword] = [kind for kind in _widened(types_of(first)) if kind in _widened(types_of(second))]
        elif ours != theirs:
            raise UnsupportedError(f"it combines two different {keyword}")
    return both


def types_of(schema: Mapping[str, Any]) -> list[str]:
    """Without a `type`, those that its keywords are about."""
    if "type" in schema:
        return [schema["type"]] if isinstance(schema["type"], str) else list(schema["type"])
    return [kind for kind, own in KEYWORDS.items() if not schema.keys().isdisjoint(own)] or list(KEYWORDS)


def check_exclusive(alternatives: Sequence[Schema], root: Schema | bool) -> None:
    """A grammar can only offer alternatives, which is `oneOf` if no value fits two of them."""
    if not all(_apart(one, other, root) for one, other in combinations(alternatives, 2)):
        raise UnsupportedError("a value could fit two parts of its oneOf, where anyOf would do")


def _apart(one: Schema, other: Schema, root: Schema | bool) -> bool:
    ours, theirs = ([schema["const"]] if "const" in schema else schema.get("enum") for schema in (one, other))
    if ours and theirs:
        return not any(value in theirs for value in ours)
    if "type" not in one or "type" not in other:
        return False
    shared = {*_widened(types_of(one))} & {*_widened(types_of(other))}
    tags = {*one.get("required", ()), *other.get("required", ())}
    tags &= one.get("properties", {}).keys() & other.get("properties", {}).keys()
    tagged = ([flattened(schema["properties"][tag], root) for schema in (one, other)] for tag in tags)
    return not shared or (shared == {"object"} and any(_apart(a, b, root) for a, b in tagged))


def _widened(types: list[str]) -> list[str]:
    return types + ["integer"] * ("number" in types and "integer" not in types)


def _target(reference: str, root: Any) -> Schema | bool:
    if reference != "#" and not reference.startswith("#/"):
        raise UnsupportedError(
            f"its $ref {reference[:100]} is not a path within the file, such as #/$defs/name"
        )
    try:
        for step in unquote(reference).split("/")[1:]:
            root = root[int(step) if isinstance(root, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        root = None
    if not isinstance(root, dict | bool):
        raise UnsupportedError(f"its $ref {reference[:100]} leads to no schema")
    return root
