"""Parses and checks a JSON Schema of any draft, and returns it in the keywords of draft 2020-12."""

import json
from functools import lru_cache
from typing import Any, NoReturn
from urllib.parse import unquote

from jsonschema import Draft7Validator

from draftline.errors import InputError, brief

MOST_LEVELS, MOST_PARTS = 120, 20_000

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

WITH_ONE = (
    *("items", "additionalProperties", "propertyNames", "contains"),
    *("not", "if", "then", "else", "unevaluatedItems", "unevaluatedProperties"),
)
WITH_LIST = ("allOf", "anyOf", "oneOf", "prefixItems")
WITH_NAMED = ("properties", "patternProperties", "dependentSchemas")
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_RESTRICTING = {"type", "enum", "const", "minContains", "maxContains"}.union(
    WITH_ONE, WITH_LIST, WITH_NAMED, _REFERENCES, *KEYWORDS.values()
)
_META_SCHEMA = Draft7Validator(Draft7Validator.META_SCHEMA)
"""For keywords that hold no subschema, it says the same as that of 2020-12, and is many times faster."""


class TooLargeError(InputError):
    """A schema with too many parts or levels."""


class Schema(dict[str, Any]):
    """A schema with only the keywords that restrict a value. Its subschemas are of this class too.

    What a `$ref` named is in `allOf`. Schemas may so form cycles, and are compared by identity.
    """

    path = "$"
    """Where it is, for an error."""

    __hash__, __eq__, __repr__ = object.__hash__, object.__eq__, object.__repr__  # type: ignore[assignment]


ANYTHING, NOTHING = Schema(), Schema(type=[])


@lru_cache(maxsize=512)
def read_schema(text: str, subject: str, *, is_bare: bool = False) -> Schema:
    """`subject` is what an error calls it. Unless `is_bare`, it may be wrapped as a `response_format`."""
    reader = _Reader(subject)
    try:
        root = json.loads(text, parse_constant=_no_constant, object_hook=reader.note_names)
        reader.root = root if is_bare else _unwrapped(root, subject)
        return reader.schema(reader.root, "$", 0)
    except RecursionError:
        raise _too_deep(subject) from None
    except ValueError as error:
        raise InputError(f"{subject} is not valid JSON ({brief(error)}): correct it.") from None


class _Reader:
    def __init__(self, subject: str) -> None:
        self.root: Any = None
        self._subject, self._count = subject, 0
        self._named: dict[str, object] = {}
        self._known: dict[int, tuple[object, Schema]] = {}
        """By the id of what was read, which is kept too, as an id is unique only while its object exists."""

    def note_names(self, part: dict[str, Any]) -> dict[str, Any]:
        for keyword, prefix in (("id", ""), ("$id", ""), ("$anchor", "#"), ("$dynamicAnchor", "#")):
            if isinstance(name := part.get(keyword), str):
                self._named[(prefix + name).removesuffix("#")] = part
        return part

    def schema(self, given: object, path: str, level: int) -> Schema:
        if id(given) in self._known:
            return self._known[id(given)][1]
        if isinstance(given, bool):
            return ANYTHING if given else NOTHING
        if not isinstance(given, dict):
            raise self._invalid(path, "a schema must be an object")
        if level > MOST_LEVELS:
            raise _too_deep(self._subject)
        schema, modern = Schema(), _modern(given)
        schema.path, self._known[id(given)] = path, (given, schema)
        for keyword, value in modern.items():
            if keyword not in _REFERENCES:
                schema[keyword] = self._value_of(keyword, value, f"{path}.{keyword}", level + 1)
        for reference in (str(modern[keyword]) for keyword in _REFERENCES if keyword in modern):
            target = self.schema(self._target(reference, path), reference, 0)
            schema["allOf"] = [target, *schema.get("allOf", ())]
        return schema

    def _value_of(self, keyword: str, value: Any, path: str, level: int) -> object:
        if keyword in WITH_ONE:
            self._add_parts(1)
            return self.schema(value, path, level)
        if keyword in WITH_LIST and isinstance(value, list):
            self._add_parts(len(value))
            return [self.schema(one, f"{path}[{at}]", level) for at, one in enumerate(value)]
        if keyword in WITH_NAMED and isinstance(value, dict):
            self._add_parts(len(value))
            return {name: self.schema(one, f"{path}.{name}", level) for name, one in value.items()}
        if keyword in (*WITH_LIST, *WITH_NAMED):
            raise self._invalid(path, f"it must be {'a list' if keyword in WITH_LIST else 'an object'}")
        if flaw := _flaw_in(json.dumps({keyword: value})):
            raise self._invalid(path, flaw)
        return value

    def _add_parts(self, count: int) -> None:
        self._count += count
        if self._count > MOST_PARTS:
            raise TooLargeError(f"{self._subject} has more than {MOST_PARTS:,} parts: simplify it.")

    def _target(self, reference: str, path: str) -> object:
        """Returns what a `$ref` names. It may lie anywhere, as in OpenAPI's `components`."""
        if (found := self._named.get(reference.removesuffix("#"))) is not None:
            return found
        address, _, pointer = reference.partition("#")
        inner: Any = self._named.get(address) if address else self.root
        if inner is None or pointer[:1] not in ("", "/"):
            raise self._invalid(path, f"{reference[:100]} is not a path within the file, such as #/$defs/a")
        try:
            for step in unquote(pointer).split("/")[1:]:
                name = step.replace("~1", "/").replace("~0", "~")
                inner = inner[int(step) if isinstance(inner, list) else name]
        except (LookupError, TypeError, ValueError):
            raise self._invalid(path, f"{reference[:100]} leads to no schema") from None
        return inner

    def _invalid(self, path: str, flaw: str) -> InputError:
        return InputError(f"{self._subject} is not a valid schema (at {path[:200]}, {flaw}): correct it.")


def _modern(given: dict[str, Any]) -> dict[str, Any]:
    """Returns the keywords that restrict, with `const`, `nullable` and older drafts' forms rewritten."""
    if given.get("nullable") is True:
        return {"anyOf": [given | {"nullable": False}, {"type": "null"}]}
    part = {keyword: value for keyword, value in given.items() if keyword in _RESTRICTING}
    if isinstance(part.get("items"), list):
        part["prefixItems"] = part.pop("items")
        if "additionalItems" in given:
            part["items"] = given["additionalItems"]
    for closed, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if isinstance(part.get(exclusive), bool) and part.pop(exclusive) and closed in part:
            part[exclusive] = part.pop(closed)
    also: list[object] = []
    if "const" in part:
        also += [{"enum": part["enum"]}] if "enum" in part else []
        part["enum"] = [part.pop("const")]
    for needs in (given.get("dependencies"), given.get("dependentRequired")):
        if isinstance(needs, dict):
            named = {name: {"required": one} if isinstance(one, list) else one for name, one in needs.items()}
            also.append({"dependentSchemas": named})
    if also and isinstance(others := part.get("allOf", []), list):
        part["allOf"] = others + also
    return part


@lru_cache(maxsize=1024)
def _flaw_in(text: str) -> str | None:
    return next(map(brief, _META_SCHEMA.iter_errors(json.loads(text))), None)


def _unwrapped(schema: Any, subject: str) -> object:
    """Returns the schema inside any wrappers of OpenAI's `response_format`."""
    for wrapper in ("json_schema", "schema"):
        if isinstance(schema, dict) and isinstance(schema.get(wrapper), dict):
            schema = schema[wrapper]
    if not isinstance(schema, dict | bool):
        raise InputError(f"{subject} is not valid JSON (a schema is an object): correct it.")
    if isinstance(schema, dict) and schema and not _modern(schema):
        raise InputError(f'{subject} has no keyword that restricts anything: start it with "type", say.')
    return {"type": "object"} if schema == {"type": "json_object"} else schema


def _no_constant(word: str) -> NoReturn:
    raise ValueError(f"{word} is not a number")


def _too_deep(subject: str) -> InputError:
    return TooLargeError(f"{subject} is nested more than {MOST_LEVELS} levels deep: flatten it.")
