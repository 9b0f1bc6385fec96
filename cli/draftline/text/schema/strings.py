"""Strings of a length, a format or a pattern."""

import json
import re
from collections.abc import Iterable, Mapping
from typing import Any

from draftline.text.schema.rules import Rules, UnsupportedError, character, literal, one_of

Ranges = list[tuple[int, int]]

_CHARACTER = (
    r'[^"\\\x00-\x1F] | "\\" (["\\/bfnrt] | "u" ([0-9a-cefA-CEF] [0-9a-fA-F] | [dD] [0-7]) [0-9a-fA-F]{2})'
)

_DATE = r"[12]\d{3}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_LEAP_DAY = r"(19|20)(0[48]|[2468][048]|[13579][26])-02-29|2000-02-29"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,6})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_FORMATS = {
    "date": f"{_DATE}|{_LEAP_DAY}",
    "time": _TIME,
    "date-time": f"({_DATE}|{_LEAP_DAY})T{_TIME}",
    "uuid": r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
    "email": r"[\w+-]+(\.[\w+-]+)*@([a-z0-9-]+\.)+[a-z]{2,}",
}

_UNESCAPED: Ranges = [(0x20, 0x21), (0x23, 0x5B), (0x5D, 0xD7FF), (0xE000, 0x10FFFF)]
_ESCAPED = '"\\\n\r\t'
_CATEGORIES: dict[str, Ranges] = {
    "DIGIT": [(48, 57)],
    "WORD": [(48, 57), (65, 90), (95, 95), (97, 122)],
    "SPACE": [(9, 13), (32, 32)],
}


def string(schema: Mapping[str, Any], rules: Rules) -> str:
    pattern, form = schema.get("pattern"), _FORMATS.get(schema.get("format", ""))
    fewest, most = int(schema.get("minLength", 0)), schema.get("maxLength")
    if pattern is None and (form is None or fewest > 1 or most is not None):
        inside = rules.repeated(_CHARACTER, fewest, most and int(most))
    elif pattern is not None and (fewest or most is not None):
        raise UnsupportedError("it has a length beside a pattern, where a count in the pattern would do")
    else:
        inside = _Pattern(rules).whole(f"^({form})$" if pattern is None else pattern)
    return f'"\\"" {inside} "\\""'


class _Pattern:
    """Walks the tree that Python's parser of regular expressions makes."""

    def __init__(self, rules: Rules) -> None:
        self._rules = rules
        self._anchors: set[str] = set()

    def whole(self, pattern: str) -> str:
        try:
            parsed = re._parser.parse(pattern)  # type: ignore[attr-defined]
        except re.error as error:
            raise UnsupportedError(f"its pattern has syntax that Python's do not ({error.msg})") from None
        body = self._sequence(parsed, first=True, last=True)
        anything = self._rules.repeated(_CHARACTER, 0, None)
        return " ".join(
            [anything] * ("BEGINNING" not in self._anchors)
            + [body]
            + [anything] * ("END" not in self._anchors)
        )

    def _sequence(self, items: Any, *, first: bool = False, last: bool = False) -> str:
        parts = [
            self._item(str(kind), value, first and at == 0, last and at == len(items) - 1)
            for at, (kind, value) in enumerate(items)
        ]
        return " ".join(parts) or '""'

    def _item(self, kind: str, value: Any, first: bool, last: bool) -> str:
        match kind:
            case "LITERAL":
                return literal(json.dumps(chr(value), ensure_ascii=0xD800 <= value < 0xE000)[1:-1])
            case "NOT_LITERAL" | "ANY":
                return _any_of(_others([(10, 13)] if kind == "ANY" else [(value, value)]))
            case "IN":
                return _any_of(_members(value))
            case "BRANCH":
                return one_of(self._sequence(branch, first=first, last=last) for branch in value[1])
            case "SUBPATTERN":
                return self._sequence(value[-1], first=first, last=last)
            case "MAX_REPEAT" | "MIN_REPEAT":
                most = None if str(value[1]) == "MAXREPEAT" else value[1]
                return self._rules.repeated(self._sequence(value[2]), value[0], most)
            case "AT" if (first and "BEGINNING" in str(value)) or (last and "END" in str(value)):
                self._anchors.add(str(value).split("_")[1])
                return '""'
        raise UnsupportedError("its pattern has a look-around, a back-reference or an anchor in the middle")


def _members(items: Any) -> Ranges:
    negated = str(items[0][0]) == "NEGATE"
    ranges: Ranges = []
    for kind, value in items[negated:]:
        if str(kind) == "CATEGORY":
            own = _CATEGORIES[str(value).rpartition("_")[2]]
            opposite = "NOT" in str(value)
            # Validators differ on the digits, letters and spaces beyond ASCII, so those are never written.
            ranges += _others([*own, (128, 0x10FFFF)]) if opposite else own
            ranges += [(128, 0x10FFFF)] * negated
        else:
            ranges.append(value if str(kind) == "RANGE" else (value, value))
    return _others(ranges) if negated else ranges


def _others(ranges: Iterable[tuple[int, int]]) -> Ranges:
    gaps, start = [], 0
    for low, high in [*sorted(ranges), (0x110000, 0)]:
        if low > start:
            gaps.append((start, low - 1))
        start = max(start, high + 1)
    return gaps


def _any_of(ranges: Ranges) -> str:
    plain = _others([*_others(ranges), *_others(_UNESCAPED)])
    inside = "".join(f"{character(low)}-{character(high)}" for low, high in plain)
    escaped = [letter for letter in _ESCAPED if any(low <= ord(letter) <= high for low, high in ranges)]
    return one_of([f"[{inside}]"] * bool(plain) + [literal(json.dumps(letter)[1:-1]) for letter in escaped])
