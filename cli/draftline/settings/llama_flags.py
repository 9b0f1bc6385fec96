"""Looks up what a flag of llama.cpp's means in draftline, so that a command line for it can be pasted."""

import tomllib
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple


class Flag(NamedTuple):
    kind: Literal["alias", "applied", "not-needed", "not-supported"]
    meaning: str
    """Our own flag, the reason why it is not needed, or advice."""
    takes_value: bool


@cache
def llama_flags() -> dict[str, Flag]:
    """Returns an entry for each spelling. Where the value decides the meaning, the key is `flag=value`."""
    table = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
    found: dict[str, Flag] = {}
    for kind in ("alias", "applied", "not-needed", "not-supported"):
        for meaning, groups in table[kind].items():
            for *others, last in map(str.split, groups):
                if last.startswith("="):
                    keys = [f"{spelling}={value}" for spelling in others for value in last[1:].split("|")]
                else:
                    keys = others if last == "VALUE" else [*others, last]
                found |= dict.fromkeys(keys, Flag(kind, meaning, last == "VALUE" or last.startswith("=")))
    return found
