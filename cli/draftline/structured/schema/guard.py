"""Enforces the keywords that no grammar can express, by validating the reply while it is written.

Take `{"uniqueItems": true}` and the text `["a", "a`. A closing quote would make an error that nothing later
could mend, so no token with that quote is allowed, and the model has to go on with the string.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache, partial
from typing import Any

import regex
from jsonschema import ValidationError
from jsonschema.validators import extend
from referencing import Registry
from referencing.exceptions import Unresolvable

from draftline.structured.schema.document import Document, Schema, UnsupportedError, is_long_integer
from draftline.structured.schema.partial import Open, OpenNumber, OpenText, Partial
from draftline.structured.schema.patterns import rewritten

_PATTERN_SECONDS = 0.05
_FINAL_WHILE_OPEN = ("uniqueItems", "maxProperties", "maxContains", "pattern")
"""Keywords whose errors no later text can mend. Of the others, only errors about a finished value count."""

_Errors = Iterator[ValidationError]


class Guard:
    """`patterns` are the schema's regular expressions. With `checks_digits`, each digit is validated."""

    def __init__(self, document: Document, patterns: Iterable[str], *, checks_digits: bool) -> None:
        self._checks_digits = checks_digits
        self._validator = validator_of(document)
        self._starts = [start for pattern in patterns for start in rewritten(pattern).forbidden_starts]

    def allows(self, before: Partial, now: Partial) -> bool:
        """Validating is slow, so it is done only as a value begins or ends, or for a suspect open string."""
        is_alike = (now.after_comma, bool(now.pending)) == (before.after_comma, bool(before.pending))
        if now.inside is before.inside and is_alike and not self._is_suspect(now):
            return True
        try:
            return not any(map(_is_final, self._validator.iter_errors(now.value())))
        except (ArithmeticError, RecursionError, re.error, Unresolvable, UnsupportedError):
            return False

    def _is_suspect(self, now: Partial) -> bool:
        if self._checks_digits and now.pending.lstrip(b"-").isdigit():
            return True
        if not (self._starts or now.siblings) or (text := now.open_text) is None:
            return False
        is_repeat = any(isinstance(one, str) and one.startswith(text) for one in now.siblings)
        return is_repeat or any(matches(start, text, at_start=True) for start in self._starts)


def matches(pattern: str, text: str, *, at_start: bool = False) -> bool:
    """A pattern that backtracks without end must not hold up the other requests. It then does not match."""
    try:
        engine = regex.compile(pattern)
    except regex.error:
        engine = _as_rewritten(pattern)
    with suppress(TimeoutError):
        return bool((engine.match if at_start else engine.search)(text, timeout=_PATTERN_SECONDS))
    return False


@lru_cache(maxsize=64)
def _as_rewritten(pattern: str) -> "regex.Pattern[str]":
    try:
        return regex.compile(rewritten(pattern).rewritten)
    except regex.error as error:
        raise UnsupportedError(f"its pattern {pattern[:100]} is not a regular expression ({error})") from None


def validator_of(document: Document) -> Any:
    """Returns a jsonschema validator that also understands values that are `Open`."""
    usual = document.draft.VALIDATORS

    def follow(validator: Any, reference: str, value: object, _: Schema) -> Any:
        return validator.descend(value, document.target(reference))

    own: dict[str, Callable[..., Any]] = {
        **dict.fromkeys(("$ref", "$dynamicRef", "$recursiveRef"), follow),
        "pattern": _pattern,
        "multipleOf": _multiple_of,
        "uniqueItems": partial(_unique_items, document),
        "patternProperties": _pattern_properties,
        "additionalProperties": _additional_properties,
        "oneOf": partial(_one_of, usual),
    }
    if "if" in usual:
        own["if"] = partial(_if, usual["if"])
    kind = extend(document.draft, own)  # type: ignore[no-untyped-call]
    return kind(document.root, registry=Registry())


def _is_final(error: ValidationError) -> bool:
    if not isinstance(error.instance, Open) or error.validator in _FINAL_WHILE_OPEN:
        return True
    if isinstance(error.instance, OpenNumber) and error.validator in ("const", "enum"):
        listed: Any = [error.validator_value] if error.validator == "const" else error.validator_value
        can_follow = any(str(one).startswith(error.instance.written) for one in listed)
        return any(map(is_long_integer, listed)) and not can_follow
    if error.validator == "type":
        return type(error.instance) is not Open
    if error.validator not in ("anyOf", "oneOf") or not isinstance(error.validator_value, list):
        return False
    failed = {
        inner.relative_schema_path[0]
        for inner in error.context
        if inner.relative_schema_path and _is_final(inner)
    }
    return len(failed) == len(error.validator_value)


def _pattern(_: Any, pattern: str, value: object, _schema: Schema) -> _Errors:
    if isinstance(value, OpenText):
        if any(matches(start, value, at_start=True) for start in rewritten(pattern).forbidden_starts):
            yield ValidationError("It starts in a way that its pattern forbids.")
    elif isinstance(value, str) and not matches(pattern, value):
        yield ValidationError("It does not match its pattern.")


def _pattern_properties(validator: Any, by_pattern: Schema, value: object, _schema: Schema) -> _Errors:
    """jsonschema's own would use `re`, which lacks `\\p{L}` and has no time limit."""
    for name, item in value.items() if isinstance(value, dict) else ():
        for pattern, schema in by_pattern.items():
            if matches(pattern, name):
                yield from validator.descend(item, schema)


def _additional_properties(validator: Any, other: Schema | bool, value: object, schema: Schema) -> _Errors:
    named, patterns = schema.get("properties", {}), schema.get("patternProperties", {})
    for name, item in value.items() if isinstance(value, dict) else ():
        if name not in named and not any(matches(pattern, name) for pattern in patterns):
            yield from (
                [ValidationError("It has another key.")] if other is False else validator.descend(item, other)
            )


def _one_of(usual: Any, validator: Any, branches: list[Any], value: object, schema: Schema) -> Any:
    """Formats are not checked here, so branches that differ only in their format would all match."""
    formats = [one["format"] for one in branches if isinstance(one, dict) and "format" in one]
    differ_by_format = len(branches) == len(set(formats))
    return usual["anyOf" if differ_by_format else "oneOf"](validator, branches, value, schema)


def _multiple_of(validator: Any, step: float, value: object, _schema: Schema) -> _Errors:
    """This divides in decimal, because in binary floats 0.3 is no multiple of 0.1."""
    if validator.is_type(value, "number") and Decimal(str(value)) % Decimal(str(step)):
        yield ValidationError("It is not a multiple.")


def _unique_items(document: Document, _: Any, wanted: bool, value: Any, schema: Schema) -> _Errors:
    """An open string is wrong already if all the choices that start like it have been used."""
    if not (wanted and isinstance(value, list)):
        return
    finished = [item for item in value if not isinstance(item, Open)]
    if len(set(map(_hashable, finished))) < len(finished):
        yield ValidationError("It has an item twice.")
    items = schema.get("items")
    if isinstance(items, dict) and "$ref" in items:
        items = document.target(items["$ref"])
    if value and isinstance(value[-1], OpenText) and isinstance(items, dict) and "enum" in items:
        choices = [one for one in items["enum"] if isinstance(one, str) and one.startswith(value[-1])]
        if all(one in finished for one in choices):
            yield ValidationError("It can only become a repeat.")


def _hashable(value: object) -> object:
    """The results are equal when JSON Schema calls the values equal: 1 and 1.0, but not 1 and true."""
    if isinstance(value, dict):
        return frozenset((name, _hashable(item)) for name, item in value.items())
    if isinstance(value, list):
        return ("list", *map(_hashable, value))
    return (isinstance(value, bool), value)


def _if(usual: Any, validator: Any, condition: Schema | bool, value: Any, schema: Schema) -> Any:
    """Of an open object, the condition is judged only once the properties that it names have been written."""
    if isinstance(value, Open):
        names = [*condition.get("properties", ())] if isinstance(condition, dict) else []
        if not (names and isinstance(value, dict)) or any(
            isinstance(value.get(one, Open()), Open) for one in names
        ):
            return ()
    return usual(validator, condition, value, schema)
