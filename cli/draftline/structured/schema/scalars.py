"""Strings and numbers that satisfy several schemas at once, as one schema for llguidance."""

import math
from collections.abc import Iterator
from typing import Any

from draftline.structured.schema.document import Schema, is_long_integer
from draftline.structured.schema.matching import is_possible
from draftline.structured.schema.patterns import FORMATS, rewritten

ENDLESS = 100_000
"""A larger limit on a length is lowered to this."""
_LARGEST = 9 * 10**18
"""llguidance works bounds out in 64 bits."""
_PLACES = 10**18

_ITS_OWN_FORMATS = ("duration", "hostname", "ipv4", "ipv6", "uri")


def every(parts: list[Schema], keyword: str) -> list[Any]:
    return [part[keyword] for part in parts if keyword in part]


def counts(parts: list[Schema], of_what: str) -> dict[str, int]:
    """Returns the tightest limits. For `"Length"`, these are `minLength` and `maxLength`."""
    found = {}
    if fewest := max(every(parts, f"min{of_what}"), default=0):
        found[f"min{of_what}"] = int(fewest)
    if limits := every(parts, f"max{of_what}"):
        found[f"max{of_what}"] = int(min(*limits, max(ENDLESS, fewest)))
    return found


def string(parts: list[Schema]) -> Schema | bool:
    """By the standard a format only describes, so it gives way to a pattern or length that rules it out."""
    plain = {"type": "string", **counts(parts, "Length")}
    patterns = [{"pattern": rewritten(one).rewritten} for one in every(parts, "pattern")]
    formats = [
        {"pattern": rewritten(FORMATS[name]).rewritten} if name in FORMATS else {"format": name}
        for name in every(parts, "format")
        if name in FORMATS or name in _ITS_OWN_FORMATS
    ]
    for rules in ([*patterns, *formats], patterns):
        if is_possible(schema := plain | ({"allOf": rules} if rules else {})):
            return schema
    return False


def number(parts: list[Schema], kind: str) -> Schema | bool:
    schema: Schema = {"type": kind}
    for sign, closed, open_ in ((1, "minimum", "exclusiveMinimum"), (-1, "maximum", "exclusiveMaximum")):
        if bounds := [(sign * bound, left_out) for bound, left_out in _bounds(parts, closed, open_)]:
            bound, left_out = max(bounds)
            if bound > _LARGEST:
                return {"const": sign * (math.floor(bound) + left_out)}
            if 0 < abs(bound) < 1 / _PLACES:  # Such as the least positive float.
                bound = math.ceil(bound * _PLACES) / _PLACES
            if is_long_integer(bound):  # The next float on the inner side is safe however it is rounded.
                bound = int(math.nextafter(max(bound, -_LARGEST), math.inf))
            schema[open_ if left_out else closed] = sign * max(bound, -_LARGEST)
    if steps := every(parts, "multipleOf"):
        schema["allOf"] = [{"multipleOf": step} for step in steps]
    return is_possible(schema) and schema


def _bounds(parts: list[Schema], closed: str, open_: str) -> Iterator[tuple[float, bool]]:
    """Yields each bound, and whether it is exclusive. In draft 4, the exclusive keyword is only a flag."""
    for part in parts:
        for bound, left_out in ((part.get(closed), part.get(open_) is True), (part.get(open_), True)):
            if not isinstance(bound, bool | None):
                yield bound, left_out
