"""Numbers between bounds, as alternatives of digits."""

import math
from collections.abc import Iterator, Mapping
from decimal import Decimal
from fractions import Fraction
from typing import Any

from draftline.text.schema.rules import one_of

_DIGITS = 15
"""Before the point, where there is no bound."""
_DECIMALS = 4
"""After it, unless a bound has more."""

_INTEGER = f'"-"? ("0" | [1-9] [0-9]{{0,{_DIGITS}}})'
_NUMBER = f'{_INTEGER} ("." [0-9]{{1,{_DIGITS}}})? ([eE] [-+]? [0-9]{{1,2}})?'


def number(schema: Mapping[str, Any], *, whole: bool) -> str:
    lows, highs = (
        _bounds(schema, "minimum", "exclusiveMinimum"),
        _bounds(schema, "maximum", "exclusiveMaximum"),
    )
    if not lows and not highs:
        return _INTEGER if whole else _NUMBER
    bounds = [bound for bound, _ in lows + highs]
    decimals = (
        0 if whole else max(_DECIMALS, *(min(1 - int(one.as_tuple().exponent), _DIGITS) for one in bounds))
    )
    far = min(int(max(10**_DIGITS, *(10 * abs(bound) for bound in bounds))), 10**30)
    alternatives: list[str] = []
    for places in range(decimals + 1):
        # In units of the last place.
        unit = 10**places
        low = max([-far * unit + 1, *(_above(Fraction(bound) * unit, open_) for bound, open_ in lows)])
        high = min([far * unit - 1, *(-_above(-Fraction(bound) * unit, open_) for bound, open_ in highs)])
        alternatives += _written(max(low, 0), high, places)
        alternatives += (f'"-" {digits}' for digits in _written(max(-high, 1), -low, places))
    return one_of(alternatives)


def _bounds(schema: Mapping[str, Any], closed: str, open_: str) -> list[tuple[Decimal, bool]]:
    """Each with whether it is left out. In draft 4, the exclusive keyword is a flag on the other."""
    found = [(schema.get(closed), schema.get(open_) is True), (schema.get(open_), True)]
    return [
        (Decimal(str(bound)), left_out) for bound, left_out in found if not isinstance(bound, bool | None)
    ]


def _above(bound: Fraction, left_out: bool) -> int:
    return math.floor(bound) + 1 if left_out else math.ceil(bound)


def _written(low: int, high: int, places: int) -> Iterator[str]:
    while low <= high:
        first = str(low).zfill(places + 1)
        last = min(high, 10 ** len(first) - 1)
        for digits in _between(first, str(last).zfill(len(first))):
            yield " ".join([*digits[:-places], '"."', *digits[-places:]] if places else digits)
        low = last + 1


def _between(first: str, last: str) -> Iterator[list[str]]:
    """Runs of digit classes that make up a range. Both ends have the same length."""
    rest = len(first) - 1
    if first[1:] == "0" * rest and last[1:] == "9" * rest:
        yield [f"[{first[0]}-{last[0]}]", *["[0-9]"] * rest]
    elif first[0] == last[0]:
        yield from ([f"[{first[0]}]", *digits] for digits in _between(first[1:], last[1:]))
    elif first[1:] != "0" * rest:
        yield from _between(first, first[0] + "9" * rest)
        yield from _between(f"{int(first[0]) + 1}{'0' * rest}", last)
    else:
        yield from _between(first, f"{int(last[0]) - 1}{'9' * rest}")
        yield from _between(last[0] + "0" * rest, last)
