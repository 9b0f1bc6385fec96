"""A schema's regular expression, rewritten in the syntax of llguidance's engine.

That engine has no look-arounds, back-references or word boundaries. They are left out, and the pattern is
marked as not exact, so that the guard checks the finished string against the original.
"""

import re
import warnings
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple

Ranges = list[tuple[int, int]]

_DATE = r"[12]\d{3}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_LEAP_DAY = r"(19|20)(0[48]|[2468][048]|[13579][26])-02-29|2000-02-29"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,6})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
FORMATS = {
    "date": f"^({_DATE}|{_LEAP_DAY})$",
    "time": f"^{_TIME}$",
    "date-time": f"^({_DATE}|{_LEAP_DAY})T{_TIME}$",
    "uuid": r"^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$",
    "email": r"^[\w+-]+(\.[\w+-]+)*@([a-z0-9-]+\.)+[a-z]{2,}$",
}
"""Stricter than llguidance's own, so that every validator accepts what they allow."""

_ANYTHING = "(?s:.*)"
_SURROGATES = (0xD800, 0xDFFF)
_CATEGORIES: dict[str, Ranges] = {
    "DIGIT": [(48, 57)],
    "WORD": [(48, 57), (65, 90), (95, 95), (97, 122)],
    "SPACE": [(9, 13), (32, 32)],
}
# Validators differ on the digits, letters and spaces beyond ASCII, so these count as neither in nor out.
_BEYOND_ASCII: Ranges = [(128, 0x10FFFF)]
_DOUBTFUL_SPACES: Ranges = [
    *((28, 31), (0x85, 0x85), (0xA0, 0xA0), (0x1680, 0x1680), (0x2000, 0x200A)),
    *((0x2028, 0x202F), (0x205F, 0x205F), (0x3000, 0x3000), (0xFEFF, 0xFEFF)),
]


class Pattern(NamedTuple):
    rewritten: str
    is_exact: bool
    forbidden_starts: tuple[str, ...]
    """From look-aheads such as `^(?!\\.)`. A string that starts so can never be put right."""


@lru_cache(maxsize=1024)
def rewritten(pattern: str) -> Pattern:
    try:
        with warnings.catch_warnings(action="ignore"):
            parsed = re._parser.parse(_python_syntax(pattern))  # type: ignore[attr-defined]
    except (re.error, OverflowError):  # Such as \p{L}, which llguidance knows.
        return Pattern(pattern, True, ())
    writer = _Writer()
    body = writer.sequence(parsed, first=True, last=True)
    body = f"(?i:{body})" if parsed.state.flags & re.IGNORECASE else body
    before, after = (_ANYTHING * (anchor not in writer.anchors) for anchor in ("BEGINNING", "END"))
    return Pattern(f"^{before}{body}{after}$", writer.is_exact, tuple(writer.forbidden_starts))


def _python_syntax(pattern: str) -> str:
    """JavaScript names groups in its own way, and takes the dash in `[\\w-.]` for itself."""
    pattern = re.sub(r"\(\?<(?=\w)", "(?P<", pattern)
    return re.sub(r"(?<!\\)(\\[wds])-(?=[^\]]+\])", r"\1\\-", pattern)


class _Writer:
    """Walks the tree that Python's parser of regular expressions makes."""

    def __init__(self) -> None:
        self.anchors: set[str] = set()
        self.is_exact = True
        self.forbidden_starts: list[str] = []
        self._groups: dict[int, str] = {}

    def sequence(self, items: Any, *, first: bool = False, last: bool = False) -> str:
        parts = []
        for at, (kind, value) in enumerate(items):
            parts.append(self._item(str(kind), value, first, last and at == len(items) - 1))
            first = first and str(kind) in ("AT", "ASSERT", "ASSERT_NOT")
        return f"(?:{''.join(parts)})"

    def _item(self, kind: str, value: Any, first: bool, last: bool) -> str:
        match kind:
            case "LITERAL":
                return _any_of([(value, value)])
            case "NOT_LITERAL" | "ANY":
                return _any_of(_others([(10, 13)] if kind == "ANY" else [(value, value)]))
            case "IN":
                return _any_of(_members(value))
            case "BRANCH":
                return f"(?:{'|'.join(self.sequence(one, first=first, last=last) for one in value[1])})"
            case "SUBPATTERN":
                body = self.sequence(value[-1], first=first, last=last)
                self._groups[value[0]] = f"(?i:{body})" if value[1] & re.IGNORECASE else body
                return self._groups[value[0]]
            case "ATOMIC_GROUP":
                self.is_exact = False
                return self.sequence(value, first=first, last=last)
            case "MAX_REPEAT" | "MIN_REPEAT" | "POSSESSIVE_REPEAT":
                self.is_exact &= kind != "POSSESSIVE_REPEAT"
                most = "" if str(value[1]) == "MAXREPEAT" else value[1]
                return f"{self.sequence(value[2])}{{{value[0]},{most}}}"
            case "AT" if (first and "BEGINNING" in str(value)) or (last and "END" in str(value)):
                self.anchors.add(str(value).split("_")[1])
                return ""
            case "ASSERT_NOT" if first and value[0] == 1 and "BEGINNING" in self.anchors:
                inner = _Writer()
                start = inner.sequence(value[1], first=True)
                self.forbidden_starts += [start] if inner.is_exact else []
        self.is_exact = False
        return self._groups.get(value, "") if kind == "GROUPREF" else ""


def _members(items: Any) -> Ranges:
    negated = str(items[0][0]) == "NEGATE"
    ranges: Ranges = []
    for kind, value in items[negated:]:
        if str(kind) == "CATEGORY":
            name = str(value).rpartition("_")[2]
            own, doubtful = _CATEGORIES[name], _DOUBTFUL_SPACES if name == "SPACE" else _BEYOND_ASCII
            ranges += _others([*own, *doubtful]) if "NOT" in str(value) else own
            ranges += doubtful * negated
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
    """Returns a character class, in a syntax that both llguidance and Python read."""
    kept = _others([*_others(ranges), _SURROGATES])
    inside = "".join(f"\\U{low:08X}-\\U{high:08X}" for low, high in kept)
    return f"[{inside}]" if kept else r"[^\s\S]"
