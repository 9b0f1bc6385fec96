"""llama.cpp's flags, from the table in `llama_flags.toml`."""

import tomllib
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

Kind = Literal["alias", "computed", "not-needed", "not-supported"]


class Flag(NamedTuple):
    kind: Kind
    meaning: str | Mapping[str, str]
    """The words that it becomes, the reason why it is not needed, or the advice."""
    spellings: tuple[str, ...]
    takes_value: bool
    optional_values: tuple[str, ...]
    """A next word is its value only if it is one of these."""
    harmless_values: tuple[str, ...]

    @property
    def setting(self) -> str | None:
        """The key of our own setting, if this flag is only another name for it."""
        is_plain = self.kind == "alias" and isinstance(self.meaning, str) and self.meaning.endswith(" {}")
        return str(self.meaning).split()[0][2:] if is_plain else None

    def is_harmless(self, value: str | None) -> bool:
        whole = value.rstrip("0").rstrip(".") or "0" if value and "." in value else value
        return whole in self.harmless_values


@cache
def llama_flags() -> dict[str, Flag]:
    """Returns llama.cpp's flags, with an entry for each spelling."""
    table = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
    found: list[Flag] = []
    for kind in ("alias", "computed"):
        found += (_flag(kind, meaning, key) for key, meaning in table[kind].items())
    for refusal in ("not-needed", "not-supported"):
        found += (_flag(refusal, reason, key) for reason, keys in table[refusal].items() for key in keys)
    return {spelling: flag for flag in found for spelling in flag.spellings}


def _flag(kind: Kind, meaning: str | Mapping[str, str], key: str) -> Flag:
    spellings = tuple(word for word in key.split() if word.startswith("-"))
    last, _, harmless = key.split()[-1].partition("=")
    optional = tuple(last.strip("[]").split("|")) if last.startswith("[") else ()
    return Flag(kind, meaning, spellings, last == "VALUE", optional, tuple(filter(None, harmless.split("|"))))
