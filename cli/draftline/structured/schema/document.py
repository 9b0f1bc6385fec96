"""A schema as its author wrote it: parsed, checked, and with a way to follow its references."""

import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NoReturn
from urllib.parse import unquote

from jsonschema import Draft4Validator, Draft7Validator, Draft202012Validator, SchemaError
from jsonschema.validators import validator_for

from draftline.errors import InputError, brief

Schema = dict[str, Any]

MOST_LEVELS = 120

KEYWORDS = {
    "object": (
        *("properties", "required", "additionalProperties", "patternProperties", "propertyNames"),
        *("minProperties", "maxProperties"),
    ),
    "array": ("items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains"),
    "string": ("minLength", "maxLength", "pattern", "format"),
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    "boolean": (),
    "null": (),
}
"""The keywords that apply to values of only one type."""

_WITH_ONE = (
    *("items", "additionalItems", "additionalProperties", "propertyNames", "contains"),
    *("not", "if", "then", "else", "unevaluatedItems", "unevaluatedProperties"),
)
_WITH_LIST = ("allOf", "anyOf", "oneOf", "prefixItems", "items")
_WITH_NAMED = ("properties", "patternProperties", "dependencies", "dependentSchemas", "$defs", "definitions")
_RESTRICTING = {"type", "enum", "const", "$ref", "dependentRequired"}.union(
    _WITH_ONE, _WITH_LIST, _WITH_NAMED[:-2], *KEYWORDS.values()
)


class UnsupportedError(Exception):
    """Its text says what in a schema cannot be enforced."""


class Document:
    """`subject` is what an error calls the schema. Nothing is ever fetched.

    With `is_bare`, the text is taken as a schema, and not as a possible `response_format` wrapper.
    """

    def __init__(self, text: str, subject: str, *, is_bare: bool = False) -> None:
        try:
            root = json.loads(text, parse_constant=_no_constant)
        except ValueError as error:
            raise InputError(f"{subject} is not valid JSON ({brief(error)}): correct it.") from None
        except RecursionError:
            raise _too_deep(subject) from None
        self.root = root if is_bare else _unwrapped(root, subject)
        parts = [*_parts(self.root, subject)]
        self.draft = _draft_of(self.root, parts, subject)
        """The validator class of jsonschema for its version of the standard."""
        self._named: dict[str, Schema] = {}
        for _, part in reversed(parts):
            for keyword, prefix in (("id", ""), ("$id", ""), ("$anchor", "#"), ("$dynamicAnchor", "#")):
                if isinstance(name := part.get(keyword), str):
                    self._named[(prefix + name).removesuffix("#")] = part
            _tidy(part)
        self._targets: dict[str, Schema | bool] = {}

    def target(self, reference: str) -> Schema | bool:
        """Returns the schema that a `$ref` names. It may lie anywhere, as in OpenAPI's `components`."""
        if reference not in self._targets:
            self._targets[reference] = self._found_at(reference)
            for _, part in reversed([*_parts(self._targets[reference], f"The schema at {reference[:100]}")]):
                _tidy(part)
        return self._targets[reference]

    def _found_at(self, reference: str) -> Schema | bool:
        address, _, pointer = reference.partition("#")
        found: Any = self._named.get(reference.removesuffix("#"))
        if found is None:
            found = self._named.get(address) if address else self.root
            if found is None or pointer[:1] not in ("", "/"):
                raise UnsupportedError(
                    f"its $ref {reference[:100]} is not a path within the file, such as #/$defs/name"
                )
            try:
                for step in unquote(pointer).split("/")[1:]:
                    name = step.replace("~1", "/").replace("~0", "~")
                    found = found[int(step) if isinstance(found, list) else name]
            except (LookupError, TypeError, ValueError):
                found = None
        if not isinstance(found, dict | bool):
            raise UnsupportedError(f"its $ref {reference[:100]} leads to no schema")
        return found


def _no_constant(word: str) -> NoReturn:
    raise ValueError(f"{word} is not a number")


def _too_deep(subject: str) -> InputError:
    return InputError(f"{subject} is nested more than {MOST_LEVELS} levels deep: flatten it.")


def _unwrapped(schema: Any, subject: str) -> Schema | bool:
    """Returns the schema inside any wrappers of OpenAI's `response_format`."""
    for wrapper in ("json_schema", "schema"):
        if isinstance(schema, dict) and isinstance(schema.get(wrapper), dict):
            schema = schema[wrapper]
    if not isinstance(schema, dict | bool):
        raise InputError(f"{subject} is not valid JSON (a schema is an object): correct it.")
    if isinstance(schema, dict) and schema and schema.keys().isdisjoint(_RESTRICTING):
        raise InputError(f'{subject} has no keyword that restricts anything: start it with "type", say.')
    return {"type": "object"} if schema == {"type": "json_object"} else schema


def _mapped(schema: Schema, change: Callable[[str, Schema], object]) -> Schema:
    """Returns a copy with each direct subschema replaced by `change(its path, the subschema)`."""

    def one(step: str, value: object) -> object:
        return change(step, value) if isinstance(value, dict) else value

    copy = dict(schema)
    for keyword, value in schema.items():
        if keyword in _WITH_LIST and isinstance(value, list):
            copy[keyword] = [one(f".{keyword}[{at}]", item) for at, item in enumerate(value)]
        elif keyword in _WITH_NAMED and isinstance(value, dict):
            copy[keyword] = {name: one(f".{keyword}.{name}", item) for name, item in value.items()}
        elif keyword in _WITH_ONE:
            copy[keyword] = one(f".{keyword}", value)
    return copy


def _parts(root: Schema | bool, subject: str) -> Iterator[tuple[str, Schema]]:
    """Yields the root and all its subschemas with their paths, level by level."""
    level = [("$", root)] if isinstance(root, dict) else []
    for _ in range(MOST_LEVELS + 1):
        yield from level
        below: list[tuple[str, Schema]] = []
        for path, part in level:
            _mapped(part, lambda step, inner: below.append((path + step, inner)))  # noqa: B023
        level = below
    if level:
        raise _too_deep(subject)


def _draft_of(root: Schema | bool, parts: list[tuple[str, Schema]], subject: str) -> Any:
    """Returns the validator of the version that the schema names, or else of the latest that accepts it.

    Each part is checked without those inside it, as jsonschema runs out of stack on a deep schema.
    """
    drafts: list[Any] = [Draft202012Validator, Draft7Validator, Draft4Validator]
    if isinstance(root, dict) and isinstance(root.get("$schema"), str):
        with suppress(ValueError):  # It is not even an address.
            drafts = [validator_for(root, default=Draft202012Validator)]
    shallow = {json.dumps(_mapped(part, lambda *_: {})): path for path, part in reversed(parts)}
    flaws = []
    for draft in drafts:
        try:
            for text, path in shallow.items():  # noqa: B007
                draft.check_schema(json.loads(text), format_checker=None)
        except SchemaError as error:
            flaws.append(f"at {path[:200]}{error.json_path[1:]}, {brief(error)}")
        else:
            return draft
    raise InputError(f"{subject} is not a valid schema ({flaws[0]}): correct it.")


def _tidy(part: Schema) -> None:
    """Drops `$schema`, and turns OpenAPI's `nullable: true` into JSON Schema's type null."""
    part.pop("$schema", None)  # jsonschema would change to a class without the guard's keywords.
    if part.pop("nullable", None) is not True:
        return
    if not part.keys().isdisjoint(("$ref", "allOf", "anyOf", "oneOf", "const", "enum")):
        inner = {keyword: part.pop(keyword) for keyword in [*part] if keyword in _RESTRICTING}
        part["anyOf"] = [inner, {"type": "null"}]
    elif "null" not in (types := types_of([part])):
        part["type"] = [*types, "null"]


def types_of(parts: list[Schema]) -> list[str]:
    """Returns the types that all the parts allow. Where none has a `type`, their keywords imply one."""
    typed = [part["type"] for part in parts if "type" in part]
    if not typed:
        used = {keyword for part in parts for keyword in part}
        return [kind for kind, own in KEYWORDS.items() if not used.isdisjoint(own)] or [*KEYWORDS]
    allowed = [*KEYWORDS, "integer"]
    for given in typed:
        kinds = [given] if isinstance(given, str) else given
        allowed = [kind for kind in allowed if kind in kinds or (kind == "integer" and "number" in kinds)]
    return [kind for kind in allowed if kind != "integer" or "number" not in allowed]


def is_long_integer(value: object) -> bool:
    """llguidance holds numbers as floats, which would round such a one."""
    return isinstance(value, int) and abs(value) > 2**53
