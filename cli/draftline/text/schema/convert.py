"""A schema's text, checked, as a grammar. Properties are written in the schema's order, and no others."""

import json
import re
from typing import Any, NoReturn, cast

from jsonschema import Draft7Validator, Draft202012Validator, SchemaError
from jsonschema.validators import validator_for
from referencing import Registry
from referencing.exceptions import Unresolvable

from draftline.errors import InputError, brief
from draftline.text.schema.combining import RESTRICTING, Schema, check_exclusive, flattened, merged, types_of
from draftline.text.schema.numbers import number
from draftline.text.schema.rules import Rules, UnsupportedError, literal, one_of
from draftline.text.schema.strings import string

# Bounded, or a model that is kept from what it wants to say would write spaces for ever.
_SPACE = r'"" | " " | "\n" [ \t]{0,20}'
_MOST_RULES = 20_000


def to_grammar(text: str, subject: str) -> str:
    """`subject` is what an error calls the schema."""
    try:
        schema = _unwrapped(json.loads(text, parse_constant=_no_constant), subject)
        converter = _Converter(schema, _validator(schema))
    except SchemaError as error:
        raise InputError(
            f"{subject} is not a valid schema (at {error.json_path}, {brief(error)}): correct it."
        ) from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{subject} is not valid JSON ({brief(error)}): correct it.") from None
    try:
        return converter.grammar()
    except UnsupportedError as error:
        cause = str(error)
    except RecursionError:
        cause = "it is nested too deeply, or is defined as itself"
    except (
        ArithmeticError,
        AttributeError,
        LookupError,
        TypeError,
        ValueError,
        re.error,
        Unresolvable,
    ) as error:
        cause = f"a part that it refers to is malformed ({brief(error)})"
    where = ".".join(["$", *converter.path[:10]])
    raise InputError(f"{subject} cannot be enforced at {where}, as {cause}: simplify it, or use --grammar.")


def _unwrapped(schema: Any, subject: str) -> Any:
    """Out of the wrappers of OpenAI's `response_format`."""
    for wrapper in ("json_schema", "schema"):
        if isinstance(schema, dict) and isinstance(schema.get(wrapper), dict):
            schema = schema[wrapper]
    if isinstance(schema, dict) and schema and schema.keys().isdisjoint(RESTRICTING):
        raise InputError(f'{subject} has no keyword that restricts anything: start it with "type", say.')
    return schema


def _no_constant(word: str) -> NoReturn:
    raise ValueError(f"{word} is not a number")


def _validator(schema: Any) -> Any:
    """Of the draft that it names, or else the latest that it is valid in. It never fetches anything."""
    if not isinstance(schema, dict | bool):
        raise ValueError("a schema is an object")
    named = isinstance(schema, dict) and isinstance(schema.get("$schema"), str)
    kind: Any = validator_for(schema, default=Draft202012Validator) if named else Draft202012Validator
    try:
        kind.check_schema(schema, format_checker=None)
    except SchemaError:
        if named:
            raise
        kind = cast(Any, Draft7Validator)
        kind.check_schema(schema, format_checker=None)
    return kind(schema, registry=Registry())


class _Converter:
    def __init__(self, root: Schema | bool, validator: Any) -> None:
        self.path: list[str] = []
        """The properties that lead to where it is."""
        self._root, self._validator = root, validator
        self._rules = Rules()
        self._names: dict[str, str] = {}

    def grammar(self) -> str:
        bodies = {
            "root": self._value(self._root),
            "space": _SPACE,
            "comma": '"," space',
            **self._rules.bodies,
        }
        return "".join(f"{name} ::= {body}\n" for name, body in bodies.items())

    def _value(self, given: Schema | bool) -> str:
        schema = flattened(given, self._root)
        if (text := json.dumps(schema)) not in self._names:
            if len(self._rules.bodies) > _MOST_RULES:
                raise UnsupportedError(f"it makes more than {_MOST_RULES:,} rules")
            name = self._names[text] = self._rules.reserve()
            self._rules.bodies[name] = one_of(self._alternatives(schema))
        return self._names[text]

    def _alternatives(self, schema: Schema) -> list[str]:
        if "const" in schema or "enum" in schema:
            values = [schema["const"]] if "const" in schema else schema["enum"]
            valid = filter(self._validator.evolve(schema=schema).is_valid, values)
            return [literal(_dumped(value)) for value in valid]
        for keyword in sorted(schema.keys() & {"anyOf", "oneOf"}):
            rest = {name: value for name, value in schema.items() if name != keyword}
            parts = [
                merged(rest, flattened(part, self._root)) for part in schema[keyword] if part is not False
            ]
            if keyword == "oneOf":
                check_exclusive(parts, self._root)
            return [self._value(part) for part in parts if part.get("type") != []]
        return [self._of_type(kind, schema) for kind in types_of(schema)]

    def _of_type(self, kind: str, schema: Schema) -> str:
        match kind:
            case "object":
                return f'"{{" space {self._members(schema)} "}}"'
            case "array":
                return f'"[" space {self._items(schema)} "]"'
            case "string":
                return string(schema, self._rules)
            case "number" | "integer":
                return number(schema, whole=kind == "integer")
        return {"boolean": '"true" | "false"', "null": '"null"'}[kind]

    def _members(self, schema: Schema) -> str:
        others, required = schema.get("additionalProperties", True), schema.get("required", [])
        properties = schema.get("properties", {})
        properties = properties | {name: others for name in required if name not in properties}
        if not properties and others is not False:
            member = self._rules.named(f'{self._value({"type": "string"})} ":" space {self._value(others)}')
            return f"({member} (comma {member})* space)?"
        # From the last property back: what may follow if no member has been written yet, and if one has.
        fresh, later = '""', "space"
        for name, own in reversed(properties.items()):
            if own is not False or name in required:
                self.path.append(name)
                member = f'{literal(_dumped(name))} ":" space {self._value(own)} {later}'
                self.path.pop()
                fresh = self._rules.named(member if name in required else f"{member} | {fresh}")
                later = self._rules.named(f"comma {member}" + ("" if name in required else f" | {later}"))
        return fresh

    def _items(self, schema: Schema) -> str:
        leading, rest = schema.get("prefixItems", []), schema.get("items", not schema.get("prefixItems"))
        if isinstance(rest, list):  # As drafts before 2020 write a tuple.
            leading, rest = rest, False
        fewest, most = int(schema.get("minItems", 0)), schema.get("maxItems")
        if "items" not in schema and fewest > len(leading):
            rest = True
        most = min(len(leading), len(leading) if most is None else most) if rest is False else most
        if most is not None and most < fewest:
            raise UnsupportedError("it needs more items than it allows")
        if most == 0:
            return ""
        first = [self._value(item) for item in (leading or [rest])[: most and int(most)]]
        more = None if most is None else int(most) - len(first)
        others = (
            ""
            if more == 0
            else self._rules.repeated(f"comma {self._value(rest)}", max(fewest - len(first), 0), more)
        )
        return f"({' comma '.join(first)} {others} space)" + "?" * (not fewest and not leading)


def _dumped(value: object) -> str:
    """Half a surrogate pair cannot be written but as an escape."""
    return json.dumps(value, ensure_ascii=False).encode(errors="backslashreplace").decode()
