"""A grammar under construction, in llama.cpp's GBNF."""

from collections.abc import Iterable

_MOST_REPEATS = 1000  # In one rule: llama.cpp takes a bound over 2,000 for no bound at all.
_ENDLESS = 100_000


class UnsupportedError(Exception):
    """Its text says what in a schema cannot be enforced."""


class Rules:
    def __init__(self) -> None:
        self.bodies: dict[str, str] = {}
        self._names: dict[str, str] = {}

    def named(self, body: str) -> str:
        if body not in self._names:
            self._names[body] = self.reserve()
            self.bodies[self._names[body]] = body
        return self._names[body]

    def reserve(self) -> str:
        """A name for a rule that may refer to itself."""
        name = f"r{len(self.bodies)}"
        self.bodies[name] = ""
        return name

    def repeated(self, item: str, fewest: int, most: int | None) -> str:
        if most is not None and most < fewest:
            raise UnsupportedError("its minimum is above its maximum")
        if fewest > _ENDLESS:
            raise UnsupportedError(f"it needs more than {_ENDLESS:,} of something")
        item = self.named(item)
        thousand = f"{item}{{{_MOST_REPEATS}}}"
        needed = [self.named(thousand) for _ in range(fewest // _MOST_REPEATS)]
        needed += [f"{item}{{{rest}}}"] if (rest := fewest % _MOST_REPEATS) else []
        if most is None:
            return " ".join([*needed, f"{item}*"])
        thousands, rest = divmod(min(most - fewest, _ENDLESS), _MOST_REPEATS)
        more = f"{item}{{0,{rest}}}" if rest else '""'
        for _ in range(thousands):
            more = self.named(
                f"{self.named(f'{item}{{0,{_MOST_REPEATS - 1}}}')} | {self.named(thousand)} {more}"
            )
        return " ".join([*needed, more])


def one_of(alternatives: Iterable[str]) -> str:
    if not (kept := list(dict.fromkeys(alternatives))):
        raise UnsupportedError("no value can satisfy it")
    return f"({' | '.join(kept)})"


def literal(text: str) -> str:
    return '"' + "".join(character(ord(letter)) for letter in text) + '"'


def character(code: int) -> str:
    """As it is written between quotes or brackets."""
    return chr(code) if chr(code).isascii() and chr(code).isalnum() else f"\\U{code:08X}"
