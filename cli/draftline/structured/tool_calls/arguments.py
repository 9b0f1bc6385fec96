"""Translates a tool call's arguments to JSON, symbol by symbol as the model writes them.

The JSON goes both to the client and to the tool's schema, which so holds whatever the syntax. Each class is a
place in the arguments, and never changes.
"""

import json
import re
from collections.abc import Callable
from typing import Literal, NamedTuple, Protocol


class Arguments(Protocol):
    @property
    def is_done(self) -> bool: ...

    def step(self, symbol: str) -> "tuple[Arguments, str] | None":
        """Returns the next place and the JSON that is now certain, or None if the syntax forbids it."""
        ...

    def outlooks(self) -> list[str]:
        """While text is held back, the JSON that it may turn into. The schema must allow one of them."""
        ...

    def expected(self, json_expected: Callable[[], str]) -> str:
        """What is sure or likely to come next, given what the schema forces."""
        ...


class Json(NamedTuple):
    """Arguments that are JSON already, so that only their end has to be found."""

    depth: int = 0
    in_string: bool = False
    is_escaped: bool = False
    is_done: bool = False

    def step(self, symbol: str) -> "tuple[Json, str]":
        if self.in_string:
            goes_on = self.is_escaped or symbol != '"'
            return Json(self.depth, goes_on, symbol == "\\" and not self.is_escaped), symbol
        depth = self.depth + (symbol in "[{") - (symbol in "]}")
        return Json(depth, symbol == '"', is_done=symbol in "]}" and depth <= 0), symbol

    def outlooks(self) -> list[str]:
        return []

    def expected(self, json_expected: Callable[[], str]) -> str:
        return json_expected()


_PARAMETER, _KEY_END, _VALUE_END, _LAST = "<parameter=", ">\n", "\n</parameter>\n", "</function>"
_WORDS = {
    "null": {"None": "null", "null": "null"},
    "boolean": {"True": "true", "true": "true", "False": "false", "false": "false"},
}
_NUMBER_START = re.compile(r"-?((0|[1-9][0-9]*)(\.([0-9]+([eE][-+]?[0-9]*)?)?|[eE][-+]?[0-9]*)?)?")


class Tags(NamedTuple):
    """Qwen3 Coder's `<parameter=city>\\nOslo\\n</parameter>`.

    Strings have no quotes, so only the schema can tell whether `12` is a number: `types_of` gives a key's.
    """

    types_of: Callable[[str], frozenset[str]]
    place: Literal["between", "key", "scalar", "text", "nested", "done"] = "between"
    held: str = ""
    key: str | None = None
    due: str = ""
    """What is left of the last value's closing tag."""
    nested: Json = Json()

    @property
    def is_done(self) -> bool:
        return self.place == "done"

    def step(self, symbol: str) -> "tuple[Tags, str] | None":
        text = self.held + symbol
        match self.place:
            case "between":
                if not (ways := self._ways(text)):
                    return None
                if text not in ways:
                    return self._replace(held=text), ""
                return Tags(self.types_of, "done" if text.endswith(_LAST) else "key", key=""), ways[text]
            case "key":
                plain, held = _up_to(_KEY_END, text)
                key = f"{self.key}{plain}"
                if held == _KEY_END:
                    return Tags(self.types_of, "scalar", key=key), f'{_escaped(plain)}": '
                return self._replace(held=held, key=key), _escaped(plain)
            case "text":
                plain, held = _up_to(_VALUE_END, text)
                if held == _VALUE_END:
                    return self._after_value(""), f'{_escaped(plain)}"'
                return self._replace(held=held), _escaped(plain)
            case "nested":
                nested = self.nested.step(symbol)[0]
                return self._after_value(_VALUE_END) if nested.is_done else self._replace(
                    nested=nested
                ), symbol
        return self._scalar(symbol)

    def _scalar(self, symbol: str) -> "tuple[Tags, str] | None":
        """A value is held back for as long as it may be a number or a word such as None."""
        types, text = self._types, self.held + symbol
        if {"{": "object", "[": "array"}.get(text) in types:
            return self._replace(place="nested", nested=Json(1)), symbol
        if symbol == "\n" and (whole := self._scalars(self.held).get(self.held)) and whole[-1] not in "-+.E":
            return self._after_value(_VALUE_END[1:]), whole
        if self._scalars(text):
            return self._replace(held=text), ""
        if "string" not in types:
            return None
        plain, held = _up_to(_VALUE_END, text)
        return self._replace(place="text", held=held), f'"{_escaped(plain)}'

    def outlooks(self) -> list[str]:
        if self.place == "between":
            return [*self._ways(self.held).values()]
        if self.place == "scalar":
            return [*self._scalars(self.held).values(), *[f'"{self.held}'] * ("string" in self._types)]
        return ['"', _escaped(self.held)] if self.held else []

    def expected(self, json_expected: Callable[[], str]) -> str:
        if self.place == "between":
            return shared_start([*self._ways(self.held)])[len(self.held) :]
        if self.place == "key" and not self.held:
            name, is_whole, _ = json_expected().partition('"')
            return name + _KEY_END * bool(is_whole)
        return _VALUE_END[len(self.held) :] if self.place == "text" and len(self.held) > 2 else ""

    @property
    def _types(self) -> frozenset[str]:
        return self.types_of((self.key or "").encode("latin-1", "replace").decode(errors="replace"))

    def _after_value(self, due: str) -> "Tags":
        return Tags(self.types_of, key=self.key, due=due)

    def _ways(self, start: str) -> dict[str, str]:
        ways = {self.due + _PARAMETER: '"' if self.key is None else ', "', self.due + _LAST: "}"}
        return {text: meaning for text, meaning in ways.items() if text.startswith(start)}

    def _scalars(self, start: str) -> dict[str, str]:
        types = self._types
        words = {word: meaning for kind in types & _WORDS.keys() for word, meaning in _WORDS[kind].items()}
        found = {word: meaning for word, meaning in words.items() if word.startswith(start)}
        return found | ({start: start} if "number" in types and _NUMBER_START.fullmatch(start) else {})


class Gemma(NamedTuple):
    """Gemma 4's `{city:<|"|>Oslo<|"|>,days:[1,2]}`, after its first brace. `quote` is that delimiter."""

    quote: str
    place: Literal["before key", "key", "value", "text"] = "before key"
    held: str = ""
    brackets: str = "{"
    """Those that are open."""

    @property
    def is_done(self) -> bool:
        return not self.brackets

    def step(self, symbol: str) -> "tuple[Gemma, str] | None":
        text = self.held + symbol
        if self.place == "text":
            plain, held = _up_to(self.quote, text)
            if held == self.quote:
                return self._replace(place="value", held=""), f'{_escaped(plain)}"'
            return self._replace(held=held), _escaped(plain)
        if self.place == "key":
            return (self._replace(place="value"), '": ') if symbol == ":" else (self, _escaped(symbol))
        if self.place == "before key" and symbol != "}":
            return None if symbol == ":" else (self._replace(place="key"), f'"{_escaped(symbol)}')
        if text == self.quote:
            return self._replace(place="text", held=""), '"'
        if self.quote.startswith(text):
            return self._replace(held=text), ""
        if self.held or symbol == '"':
            return None
        brackets = (
            self.brackets + symbol if symbol in "[{" else self.brackets[: -1 if symbol in "]}" else None]
        )
        is_key_next = symbol in "{," and brackets.endswith("{")
        return Gemma(self.quote, "before key" if is_key_next else "value", "", brackets), symbol

    def outlooks(self) -> list[str]:
        return ['"', *[_escaped(self.held)] * (self.place == "text")] if self.held else []

    def expected(self, json_expected: Callable[[], str]) -> str:
        if self.place != "key":
            return ""
        name, is_whole, _ = json_expected().partition('"')
        return name + ":" * bool(is_whole)


def shared_start(texts: list[str]) -> str:
    first, last = min(texts, default=""), max(texts, default="")
    return first[: next((at for at, symbol in enumerate(first) if symbol != last[at]), len(first))]


def _up_to(end: str, text: str) -> tuple[str, str]:
    """Splits off the ending of `text` that is `end`, or the start of it."""
    at = next(at for at in range(len(text) + 1) if end.startswith(text[at:]))
    return text[:at], text[at:]


def _escaped(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)[1:-1]
