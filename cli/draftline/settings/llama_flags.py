"""Looks up what a flag of llama.cpp's means in draftline, so that a command line for it can be pasted."""

import json
import tomllib
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Literal, NamedTuple

from draftline.errors import InputError
from draftline.text.files import read_setting


class Flag(NamedTuple):
    kind: Literal["alias", "applied", "read", "not-needed", "not-supported"]
    meaning: str
    """Our own flag, the reason why it is not needed, or advice."""
    takes_value: bool

    def as_ours(self, value: str, encoding: str | None) -> list[str]:
        """Returns draftline's words for a flag of the kind `alias` or `read`."""
        if self.kind == "alias":
            return [self.meaning.replace("{}", value)]
        if self.meaning == "--think":
            return _template_switches(value)
        text = read_setting(Path(value), f"file for {self.meaning}", encoding)
        if self.meaning == "--system":
            return ["--system", text.strip("\n")]
        keys = [line for line in map(str.strip, text.splitlines()) if line and not line.startswith("#")]
        return [f"--api-key={key}" for key in keys or [""]]


@cache
def llama_flags() -> dict[str, Flag]:
    """Returns an entry for each spelling. Where the value decides the meaning, the key is `flag=value`."""
    table = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
    found: dict[str, Flag] = {}
    for kind in ("alias", "applied", "read", "not-needed", "not-supported"):
        for meaning, groups in table[kind].items():
            for *others, last in map(str.split, groups):
                if last.startswith("="):
                    keys = [f"{spelling}={value}" for spelling in others for value in last[1:].split("|")]
                else:
                    keys = others if last == "VALUE" else [*others, last]
                found |= dict.fromkeys(keys, Flag(kind, meaning, last == "VALUE" or last.startswith("=")))
    return found


def _template_switches(value: str) -> list[str]:
    think = {"true": "--think", "false": "--no-think"}
    words = {"enable_thinking": think.__getitem__, "reasoning_effort": "--reasoning-effort={}".format}
    with suppress(ValueError, RecursionError, TypeError, KeyError):
        given = json.loads(value)
        found = [words[name](str(given.pop(name)).lower()) for name in words if name in {**given}]
        return found + [f"--template-variables={json.dumps(given)}"] * bool(given)
    raise InputError(
        '--chat-template-kwargs takes a JSON object such as {"enable_thinking": false}: correct it.'
    )
