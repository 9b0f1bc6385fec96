"""Rewrites a JSON Schema's regular expressions for llguidance, and matches finished strings against them."""

from contextlib import suppress
from functools import lru_cache
from typing import NamedTuple

import regex

from draftline.structured.matcher import UnsupportedError
from draftline.structured.schema.matching import is_possible

_DATE = r"[12]\d{3}-((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_LEAP_DAY = r"(19|20)(0[48]|[2468][048]|[13579][26])-02-29|2000-02-29"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,6})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
FORMATS = {
    "date": {"pattern": f"^({_DATE}|{_LEAP_DAY})$"},
    "time": {"pattern": f"^{_TIME}$"},
    "date-time": {"pattern": f"^({_DATE}|{_LEAP_DAY})T{_TIME}$"},
    "uuid": {"pattern": r"^[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}$"},
    "email": {"pattern": r"^[\w+-]+(\.[\w+-]+)*@([a-z0-9-]+\.)+[a-z]{2,}$"},
    **{name: {"format": name} for name in ("duration", "hostname", "ipv4", "ipv6", "uri")},
}
"""What llguidance is told for each format. Its own dates and emails are laxer than some validators'."""

_SECONDS, _LONGEST = 0.05, 100_000
_CLASS = r"\[\^?\]?(?:\[:\w+:\]|[^\]\\]|\\.)*+\]?"
_PIECE = regex.compile(
    rf"""(?P<assertion> \(\?<?[=!] (?P<rest> (?: [^()\[\\] | \\. | {_CLASS} | \((?&rest) )*+ \)? ) | \\[bB] )
    | (?P<reference> \\[1-9] | \(\?P=\w+\) )
    | (?P<class> {_CLASS} )
    | \\[pPxu]\{{\w[\w=]*\}} | (?: [*+?] | \{{\d+(?:,\d*)?\}} ) \+? | \{{, (?=\d+\}}) | \(\?> | \\. | .""",
    regex.VERBOSE | regex.DOTALL,
)
_IN_CLASS = regex.compile(r"\[:\w+:\]|\\[dDwWsS]-|\\.|-(?=\\[dDwWsS])|(?<=-)-|[\[&~]", regex.DOTALL)
_SPELT_OTHERWISE = {"{": r"\{", "{,": "{0,", "(?>": "(?:", r"\Z": "$", r"\0": r"\x00"}
_INEXACT = regex.compile(r"\(\?(<?[=!]|>|P=)|\\[bBDW1-9]|[*+?{].*\+|\[.*\\[DW]|\[\^.*\\[dw]")
"""Pieces that llguidance lacks. Validators also differ on what `\\W` and `\\D` leave out."""


class Pattern(NamedTuple):
    rewritten: str
    is_exact: bool
    """If not, `rewritten` allows more than the original, and a finished string has to be checked."""


@lru_cache(maxsize=1024)
def for_llguidance(pattern: str) -> Pattern:
    """Leaves out look-arounds and word boundaries, and lets a back-reference stand for any text.

    The outer anchors hold for every alternative, as whoever writes `^red|green$` means them to.
    """
    found = [*_PIECE.finditer(pattern)]
    pieces, is_exact = [*map(_rewritten, found)], not any(_INEXACT.match(one[0]) for one in found)
    start, end = "^" * (pieces[:1] == ["^"]), "$" * (pieces[-1:] == ["$"])
    for kept in (pieces, [one for one in pieces if one not in ("^", "$")]):  # It refuses some inner anchors.
        with suppress(UnsupportedError):
            is_possible({"type": "string", "pattern": (rewritten := f"{start}(?:{''.join(kept)}){end}")})
            break
        is_exact = False
    else:
        rewritten = ""
    if not is_exact:
        _compiled(pattern)  # Refuses what is no regular expression at all.
    return Pattern(rewritten, is_exact)


def _rewritten(piece: "regex.Match[str]") -> str:
    text = piece[0]
    if piece["assertion"] or piece["reference"]:
        return "(?:)" if piece["assertion"] else "(?s:.*)"
    if piece["class"]:
        return "[" + _IN_CLASS.sub(_literal_in_class, text[1:])
    return _SPELT_OTHERWISE.get(text) or _unescaped(text)


def _literal_in_class(piece: "regex.Match[str]") -> str:
    """llguidance would read `[`, `&&`, `--` and `~~` as operations on sets, and `\\w-.` as a range."""
    text = piece[0]
    return f"{text[:-1]}\\{text[-1]}" if len(text) in (1, 3) else _unescaped(text)


def _unescaped(text: str) -> str:
    """To llguidance, `\\<` and `\\>` are word boundaries, and a backslash before `é` is an error."""
    return text[1] if len(text) == 2 and text[0] == "\\" and (text[1] in "<>" or text[1] > "~") else text


def matches(pattern: str, text: str) -> bool:
    """A pattern that backtracks without end must not hold up the other requests. It then does not match."""
    with suppress(TimeoutError):
        return bool(_compiled(pattern).search(text, timeout=_SECONDS))
    return False


@lru_cache(maxsize=1024)
def _compiled(pattern: str) -> "regex.Pattern[str]":
    if _unrolled_length(pattern) > _LONGEST:
        raise UnsupportedError(f"its pattern {pattern[:100]} repeats to more than {_LONGEST:,} characters")
    try:
        return regex.compile(regex.sub(r"\\[ux]\{(\w+)\}", lambda code: rf"\U{code[1]:0>8}", pattern))
    except regex.error as error:
        raise UnsupportedError(f"its pattern {pattern[:100]} is not a regular expression ({error})") from None


def _unrolled_length(pattern: str) -> int:
    """Compiling unrolls counted repeats with the GIL held: `((a{999}){999}){999}` would fill memory."""
    groups, last = [0], 0
    for piece in regex.findall(rf"{_CLASS}|\{{\d+[\d,]*\}}|\\.|.", pattern, regex.DOTALL):
        if piece == "(":
            groups.append(0)
        elif piece[0] == "{" and piece[1:]:
            groups[-1] += last * max(int(piece[1:-1].split(",")[0][:9]) - 1, 0)
        else:
            last = groups.pop() if piece == ")" and groups[1:] else 1
            groups[-1] += last
    return sum(groups)
