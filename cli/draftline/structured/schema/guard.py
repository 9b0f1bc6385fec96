"""Enforces the keywords of a JSON Schema that no grammar can express, by validating a reply as it is written.

Take `{"uniqueItems": true}` and the text `["a", "a`. A closing quote would make an error that nothing later
could mend, so no token with that quote is allowed, and the model has to go on with the string.
"""

from collections.abc import Iterator
from decimal import Decimal
from typing import Any

from jsonschema import Draft202012Validator, ValidationError
from jsonschema.validators import extend

from draftline.structured.schema.document import ANYTHING, Schema
from draftline.structured.schema.partial import Open, OpenNumber, OpenText, Partial
from draftline.structured.schema.patterns import matches

_USUAL: Any = Draft202012Validator.VALIDATORS
_FINAL_WHILE_OPEN = ("uniqueItems", "maxProperties", "maxContains")
"""Keywords whose errors no later text can mend. Of the others, only errors about a finished value count."""

_Errors = Iterator[ValidationError]


class Guard:
    """With `checks_digits`, a number is validated at each digit."""

    def __init__(self, schema: Schema, *, checks_digits: bool) -> None:
        self._validator, self._checks_digits = Validator(schema), checks_digits

    def allows(self, before: Partial, now: Partial) -> bool:
        """Validating is slow, so it is done only as a value begins or ends, or for a suspect open one."""
        is_alike = (now.after_comma, bool(now.pending)) == (before.after_comma, bool(before.pending))
        if now.inside is before.inside and is_alike and not self._is_suspect(now):
            return True
        try:
            return not any(map(_is_final, self._validator.iter_errors(now.value())))
        except Exception:  # jsonschema cannot judge it, as for a reference to itself, so it may be invalid.
            return False

    def _is_suspect(self, now: Partial) -> bool:
        if not now.siblings or (text := now.open_text) is None:
            return self._checks_digits and now.pending.lstrip(b"-").isdigit()
        return any(isinstance(one, str) and one.startswith(text) for one in now.siblings)


def is_long_integer(value: object) -> bool:
    """llguidance holds numbers as floats, which would round such a one."""
    return isinstance(value, int) and abs(value) > 2**53


def hashable(value: object) -> object:
    """The results are equal when JSON Schema calls the values equal: 1 and 1.0, but not 1 and true."""
    if isinstance(value, dict):
        return frozenset((name, hashable(item)) for name, item in value.items())
    if isinstance(value, list):
        return ("list", *map(hashable, value))
    return (isinstance(value, bool), value)


def _is_final(error: ValidationError) -> bool:
    value, rule = error.instance, error.validator_value
    if not isinstance(value, Open) or error.validator in _FINAL_WHILE_OPEN:
        return True
    if error.validator == "type":
        return type(value) is not Open
    if not isinstance(rule, list):
        return False
    if error.validator == "enum" and isinstance(value, OpenNumber):
        return any(map(is_long_integer, rule)) and not any(str(one).startswith(value.written) for one in rule)
    failed = {inner.relative_schema_path[0] for inner in error.context if _is_final(inner)}
    return error.validator in ("anyOf", "oneOf") and len(failed) == len(rule)


def _pattern(_: Any, pattern: str, value: object, _schema: Schema) -> _Errors:
    """jsonschema's own would use `re`, which lacks `\\p{L}` and has no time limit. So would the next two."""
    if isinstance(value, str) and not matches(pattern, value):
        yield ValidationError("It does not match its pattern.")


def _pattern_properties(validator: Any, by_pattern: Schema, value: object, _schema: Schema) -> _Errors:
    for name, item in value.items() if isinstance(value, dict) else ():
        for pattern, schema in by_pattern.items():
            if matches(pattern, name):
                yield from validator.descend(item, schema)


def _additional_properties(validator: Any, other: Schema, value: object, schema: Schema) -> _Errors:
    named, patterns = schema.get("properties", {}), schema.get("patternProperties", {})
    for name, item in value.items() if isinstance(value, dict) else ():
        if name not in named and not any(matches(pattern, name) for pattern in patterns):
            yield from validator.descend(item, other)


def _one_of(validator: Any, branches: list[Schema], value: object, schema: Schema) -> Any:
    """Formats are not checked here, so branches that differ only in their format would all match."""
    differ_by_format = len(branches) == len({one["format"] for one in branches if "format" in one})
    return _USUAL["anyOf" if differ_by_format else "oneOf"](validator, branches, value, schema)


def _multiple_of(validator: Any, step: float, value: object, _schema: Schema) -> _Errors:
    """This divides in decimal, because in binary floats 0.3 is no multiple of 0.1."""
    if validator.is_type(value, "number") and Decimal(str(value)) % Decimal(str(step)):
        yield ValidationError("It is not a multiple.")


def _unique_items(_: Any, wanted: bool, value: Any, schema: Schema) -> _Errors:
    """An open string is wrong already if all the choices that start like it have been used."""
    if not (wanted and value and isinstance(value, list)):
        return
    finished = [item for item in value if not isinstance(item, Open)]
    if len(set(map(hashable, finished))) < len(finished):
        yield ValidationError("It has an item twice.")
    items = schema.get("items", ANYTHING)
    for part in (items, *items.get("allOf", ())) if isinstance(value[-1], OpenText) else ():
        choices = (one for one in part.get("enum", ()) if isinstance(one, str) and one.startswith(value[-1]))
        if "enum" in part and all(one in finished for one in choices):
            yield ValidationError("It can only become a repeat.")


def _if(validator: Any, condition: Schema, value: Any, schema: Schema) -> Any:
    """Of an open object, the condition is judged only once the properties that it names have been written."""
    if isinstance(value, Open):
        written = value if isinstance(value, dict) else {}
        names = condition.get("properties", ())
        if not names or any(isinstance(written.get(name, Open()), Open) for name in names):
            return ()
    return _USUAL["if"](validator, condition, value, schema)


Validator: Any = extend(  # type: ignore[no-untyped-call]
    Draft202012Validator,
    {
        "pattern": _pattern,
        "patternProperties": _pattern_properties,
        "additionalProperties": _additional_properties,
        "oneOf": _one_of,
        "multipleOf": _multiple_of,
        "uniqueItems": _unique_items,
        "if": _if,
    },
)
"""A validator that also understands values that are `Open`."""
