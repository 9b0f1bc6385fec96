"""The texts that a schema allows, as something to be followed byte by byte."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

from llguidance import LLMatcher

from draftline.errors import InputError, brief
from draftline.structured import symbols
from draftline.structured.schema.document import Document, Schema, UnsupportedError
from draftline.structured.schema.guard import Guard
from draftline.structured.schema.matching import Matcher, compiled
from draftline.structured.schema.narrowing import Narrowing
from draftline.structured.schema.partial import Partial

_MOST_DIGITS = 20
"""The longest run of digits in a number. A small model that is left to itself may never end one."""
_LONG_NUMBER = re.compile(rb"\d{%d}" % (_MOST_DIGITS + 1))
_DIGITS = [b"%d" % digit for digit in range(10)]


@dataclass(frozen=True)
class Language:
    """A compiled schema. It never changes, so requests may share it."""

    narrowed: Schema
    fresh: LLMatcher
    guard: Guard | None

    def start(self) -> "JsonText":
        """Returns the empty text, for one request."""
        return JsonText(Matcher(self.fresh), self.guard, b"", Partial())

    def types_of_property(self, name: str) -> frozenset[str]:
        """Returns the JSON types of a property of the outermost object. Integers count as numbers."""
        found = [
            one["properties"].get(name, one["additionalProperties"] or True)
            for one in self._options(self.narrowed)
            if one.get("type") == "object"
        ]
        kinds: set[str] = set()
        for option in (option for value in found for option in self._options(value)):
            kinds |= (
                {option["type"]} if "type" in option else {*map(_type_of, option.get("enum", _ONE_OF_EACH))}
            )
        return frozenset(kind.replace("integer", "number") for kind in kinds) or frozenset({"string"})

    def _options(self, schema: Schema | bool) -> list[Schema]:
        if isinstance(schema, bool):
            return [{}] * schema
        if "$ref" in schema:
            return self._options(self.narrowed["$defs"][schema["$ref"].rpartition("/")[2]])
        return (
            [one for branch in schema["anyOf"] for one in self._options(branch)]
            if "anyOf" in schema
            else [schema]
        )


_TYPES: dict[type, str] = {str: "string", bool: "boolean", list: "array", dict: "object", type(None): "null"}
_ONE_OF_EACH = [0, *(kind() for kind in _TYPES)]


def _type_of(value: object) -> str:
    return _TYPES.get(type(value), "number")


class JsonText(NamedTuple):
    """The start of a valid text. Implements `decoding.spelling.Text`."""

    matcher: Matcher
    guard: Guard | None
    text: bytes
    partial: Partial
    """Kept up to date only if there is a guard."""

    @property
    def watched(self) -> None:
        return None

    def after(self, more: str) -> "JsonText | None":
        """Returns the text with `more` added, or None if no valid text starts like that."""
        data = symbols.to_bytes(more)
        return None if data is None else self._after(data) if data else self

    def _after(self, more: bytes) -> "JsonText | None":
        matcher, guard, text, partial = self
        if not matcher.accepts(text, more):
            return None
        if _LONG_NUMBER.search(text[-_MOST_DIGITS:] + more) and self._is_in_long_number(more):
            return None
        if guard:
            partial = partial.after(more)
            # A number that cannot get another digit is as good as finished.
            is_last = more[-1:].isdigit() and not any(matcher.accepts(text, more + one) for one in _DIGITS)
            if not guard.allows(
                self.partial, partial.after(b" ") if is_last and partial.siblings else partial
            ):
                return None
        return JsonText(matcher, guard, text + more, partial)

    @property
    def is_complete(self) -> bool:
        if not self.matcher.is_complete(self.text):
            return False
        return not self.guard or self.guard.allows(self.partial, self.partial.after(b" "))

    def expected(self) -> str:
        """What has to come next. A key is taken with its colon, though a space might come between them."""
        forced = symbols.of_bytes(self.matcher.forced(self.text))
        return f"{forced}:" if forced.endswith('"') and self.after(f"{forced}:") else forced

    def _is_in_long_number(self, more: bytes) -> bool:
        pending = Partial().after(self.text + more).pending
        if pending.startswith(b'"') or not _LONG_NUMBER.search(pending):
            return False
        return any(self.matcher.accepts(self.text, end) for end in (b",", b"]", b"}")) or self.is_complete


@lru_cache(maxsize=256)
def language_of(text: str, subject: str, *, is_object: bool = False, sort_keys: bool = False) -> Language:
    """`subject` is what an error calls the schema."""
    document = Document(text, subject, is_bare=is_object)
    narrowing = Narrowing(document, sort_keys=sort_keys)
    try:
        narrowed = narrowing.whole([{"type": "object"}] * is_object)
        guard = None
        if narrowing.needs_guard or narrowing.has_long_integers:
            guard = Guard(document, narrowing.patterns, checks_digits=narrowing.has_long_integers)
        return Language(narrowed, compiled(narrowed), guard)
    except UnsupportedError as error:
        cause = str(error)
    except RecursionError:
        cause = "it is nested too deeply, or is defined as itself"
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, re.error) as error:
        cause = f"a part that it refers to is malformed ({brief(error)})"
    where = ".".join(["$", *narrowing.path[:10]])
    raise InputError(f"{subject} cannot be enforced at {where}, as {cause}: simplify it, or use --grammar.")
