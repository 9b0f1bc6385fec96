"""Parses the start of a JSON text into the value that it is becoming. It must be valid as far as it goes."""

import json
import re
from typing import Any, NamedTuple

_WHOLE = re.compile(rb'\s*("(?:[^"\\]|\\.)*+"|[][{},:]|true|false|null|[-+.\deE]+(?=[^-+.\deE]))', re.DOTALL)
_WHOLE_CHARACTERS = re.compile(rb'"(?:[^\\]|\\[^u]|\\u.{4})*+', re.DOTALL)
_WORDS = {b"t": True, b"f": False, b"n": None}


class Open:
    """A value that has not ended. A plain instance stands for one that has not even begun."""


class OpenText(Open, str):
    pass


class OpenNumber(Open, int):
    written = ""


class OpenList(Open, list[Any]):
    pass


class OpenDict(Open, dict[str, Any]):
    pass


class _Container(NamedTuple):
    outer: "_Container | None"
    is_object: bool
    members: tuple[Any, ...]
    """For an object, keys and values in turn."""


class Partial(NamedTuple):
    inside: _Container = _Container(None, False, ())
    pending: bytes = b""
    """The start of a string, a number or a word."""
    after_comma: bool = False

    def after(self, more: bytes) -> "Partial":
        (inside, text, after_comma), at = self, 0
        text += more
        while found := _WHOLE.match(text, at):
            at, token = found.end(), found[1]
            after_comma = token == b","
            if token in (b"[", b"{"):
                inside = _Container(inside, token == b"{", ())
            elif token in (b"]", b"}"):
                assert inside.outer
                value = _paired(inside.members) if inside.is_object else [*inside.members]
                inside = inside.outer._replace(members=(*inside.outer.members, value))
            elif token not in (b",", b":"):
                inside = inside._replace(members=(*inside.members, json.loads(token)))
        return Partial(inside, text[at:].lstrip(), after_comma)

    @property
    def open_text(self) -> str | None:
        """The string that is being written, if one is."""
        found = _WHOLE_CHARACTERS.match(self.pending)
        return json.loads(found[0].decode(errors="ignore") + '"') if found else None

    @property
    def siblings(self) -> tuple[Any, ...]:
        """The earlier items, if it is in an array."""
        return () if self.inside.is_object else self.inside.members

    def value(self) -> Any:
        """Returns the value so far, in which whatever has not ended is an instance of `Open`."""
        inside, text = self.inside, self.open_text
        last: list[Any] = [OpenText(text)] if text is not None else []
        if not last and self.pending:
            number = OpenNumber()
            number.written = self.pending.decode()
            last = [_WORDS.get(self.pending[:1], number)]
        elif not last and self.after_comma:  # The key that is to come must count as a new one.
            last = [OpenText("\0") if inside.is_object else Open()]
        while inside.outer:
            members = (*inside.members, *last)
            last = [OpenDict(_paired((*members, Open()))) if inside.is_object else OpenList(members)]
            inside = inside.outer
        return (*inside.members, *last, Open())[0]


def _paired(members: tuple[Any, ...]) -> dict[str, Any]:
    return dict(zip(members[::2], members[1::2], strict=False))
