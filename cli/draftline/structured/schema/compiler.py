"""Compiles a JSON Schema, and follows a reply through it byte by byte."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from llguidance import LLMatcher

from draftline.errors import InputError, brief
from draftline.structured.matcher import Matcher, UnsupportedError
from draftline.structured.schema.document import Schema, read_schema
from draftline.structured.schema.guard import Guard
from draftline.structured.schema.key_order import matcher_for
from draftline.structured.schema.narrowing import Narrowed, Narrowing
from draftline.structured.schema.partial import Partial

_MOST_DIGITS = 20
"""The longest run of digits in a number. A small model that is left to itself may never end one."""
_LONG_NUMBER = re.compile(rb"\d{%d}" % (_MOST_DIGITS + 1))
_DIGITS = [b"%d" % digit for digit in range(10)]
_TYPES: dict[type, str] = {str: "string", bool: "boolean", list: "array", dict: "object", type(None): "null"}


@dataclass(frozen=True)
class CompiledSchema:
    """A compiled schema. It never changes, so requests may share it."""

    narrowed: dict[str, Any]
    fresh: LLMatcher
    guard: Guard | None

    def start(self) -> "JsonPrefix":
        """Returns the empty text, for one request."""
        return JsonPrefix(Matcher(self.fresh), self.guard, b"", Partial())

    def types_of_property(self, name: str) -> frozenset[str]:
        """Returns the JSON types of a property of the outermost object. Integers count as numbers."""
        kinds: set[str] = set()
        for outer in (one for one in self._options(self.narrowed) if "properties" in one):
            for one in self._options(outer["properties"].get(name, outer["additionalProperties"] or True)):
                kinds |= {_TYPES.get(type(value), "number") for value in one.get("enum", ())} or {
                    one.get("type", "number").replace("integer", "number")
                }
        return frozenset(kinds or {"string"})

    def _options(self, schema: Narrowed) -> Iterator[dict[str, Any]]:
        if isinstance(schema, bool):
            yield from ({"type": kind} for kind in (*_TYPES.values(), "number") if schema)
        elif "$ref" in schema:
            yield from self._options(self.narrowed["$defs"][schema["$ref"].rpartition("/")[2]])
        elif "anyOf" in schema:
            yield from (one for branch in schema["anyOf"] for one in self._options(branch))
        else:
            yield schema


class JsonPrefix(NamedTuple):
    """The start of a valid text. Implements `token_masks.Prefix`."""

    matcher: Matcher
    guard: Guard | None
    text: bytes
    partial: Partial
    """Kept up to date only if there is a guard."""

    @property
    def watched(self) -> None:
        return None

    def after(self, more: str) -> "JsonPrefix | None":
        """Returns the text with the symbols `more` added, or None if no valid text starts like that."""
        try:
            data = more.encode("latin-1")
        except UnicodeEncodeError:  # It has a control token.
            return None
        return self._after(data) if data else self

    def _after(self, more: bytes) -> "JsonPrefix | None":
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
        return JsonPrefix(matcher, guard, text + more, partial)

    @property
    def is_complete(self) -> bool:
        if not self.matcher.is_complete(self.text):
            return False
        return not self.guard or self.guard.allows(self.partial, self.partial.after(b" "))

    def expected(self) -> str:
        """What has to come next. A key is taken with its colon, though a space might come between them."""
        forced = self.matcher.forced(self.text).decode("latin-1")
        return f"{forced}:" if forced.endswith('"') and self.after(f"{forced}:") else forced

    def _is_in_long_number(self, more: bytes) -> bool:
        pending = Partial().after(self.text + more).pending
        if pending.startswith(b'"') or not _LONG_NUMBER.search(pending):
            return False
        return any(self.matcher.accepts(self.text, end) for end in (b",", b"]", b"}")) or self.is_complete


@lru_cache(maxsize=512)
def compile_schema(text: str, subject: str, *, is_object: bool = False) -> CompiledSchema:
    """`subject` is what an error calls the schema. With `is_object`, it is a tool's parameters."""
    schema, narrowing = read_schema(text, subject, is_bare=is_object), Narrowing()
    try:
        root = narrowing.value([schema, Schema(type="object")] if is_object else [schema])
        narrowing.path = "$"
        if not isinstance(root, dict):
            raise UnsupportedError("no value can satisfy it")
        narrowed = root | {"$defs": narrowing.definitions}
        guard = Guard(schema, checks_digits=narrowing.has_long_integers)
        is_guarded = narrowing.needs_guard or narrowing.has_long_integers
        # A model sees a tool's schema, but not an answer's, whose author may want reasons before a verdict.
        matcher = matcher_for(narrowed, keeps_required_order=not is_object)
        return CompiledSchema(narrowed, matcher, guard if is_guarded else None)
    except RecursionError:
        cause = "it is nested too deeply, or is defined as itself"
    except (UnsupportedError, ArithmeticError, re.error) as error:
        cause = brief(error)
    raise InputError(
        f"{subject} cannot be enforced at {narrowing.path[:200]}, as {cause}: simplify it, or use --grammar."
    )
