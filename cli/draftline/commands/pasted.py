"""A command line that was written for llama.cpp, in draftline's own flags."""

import json
import re
from collections import deque
from collections.abc import Container, Mapping
from contextlib import suppress
from pathlib import Path

from draftline.errors import InputError
from draftline.reporting import Reporter
from draftline.settings.llama_flags import Flag, llama_flags
from draftline.text.files import read_setting

_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\", "'": "'", '"': '"'}
_OF_CHAT = "use `draftline chat`"


class Pasted:
    """Translates the flags of one command line. `ours` are those of the command."""

    def __init__(self, command: str, ours: Container[str], encoding: str | None) -> None:
        self._command, self._ours, self._encoding = command, ours, encoding
        self._dropped: dict[str, list[str]] = {}
        self._hf_file: str | None = None
        self._has_escapes = False

    def translated(self, word: str, rest: deque[str]) -> list[str] | None:
        """Returns our words for a flag of llama.cpp's, or None if it is not one. `rest` has its value."""
        name, equals, value = word.partition("=")
        name = name.replace("_", "-") if name.startswith("--") else name  # llama.cpp takes both.
        if name in self._ours:
            return [name + equals + value]
        if not (flag := llama_flags().get(name)):
            return None
        if not equals and (flag.takes_value or (rest and rest[0] in flag.optional_values)):
            if not rest:
                raise InputError(f"{name} needs a value: give one after it.")
            value = rest.popleft()
        if flag.kind == "not-supported" and not (flag.is_harmless(value) or self._is_chat(flag)):
            raise InputError(
                f"{name} is a flag of llama.cpp that draftline does not support: {flag.meaning}."
            )
        if flag.kind in ("not-needed", "not-supported"):
            reason = str(flag.meaning) if flag.kind == "not-needed" else "draftline works that way already"
            self._dropped.setdefault(reason, []).append(name)
            return []
        words = self._computed(flag, name, value) if flag.kind == "computed" else _alias(flag, name, value)
        if words and words[0] not in self._ours:
            raise InputError(
                f"{name} stands for {words[0]}, which {self._command} does not take: leave it out."
            )
        return words

    def finished(self, options: list[list[str]]) -> None:
        """Applies the flags that change another's value. `options` are our flags, each with any value."""
        named = {words[0]: words for words in options if len(words) == 2}
        if self._hf_file:
            if not (model := named.get("--model") or named.get("-m")):
                raise InputError("--hf-file names a file in a repo: name that with --hf-repo.")
            model[1] = f"{model[1].partition(':')[0]}/{self._hf_file}"
        for words in options if self._has_escapes else ():
            is_prompt = self._command == "run" and not words[0].startswith("-")
            if is_prompt or words[0] in ("-p", "--prompt", "-s", "--system"):
                words[-1] = re.sub(r"\\(.)", lambda hit: _ESCAPES.get(hit[1], hit[0]), words[-1])
        if self._dropped:
            parts = (f"{', '.join(names)} ({reason})" for reason, names in self._dropped.items())
            Reporter().note(f"Not needed here, and so left out: {'; '.join(parts)}.")

    def _is_chat(self, flag: Flag) -> bool:
        return flag.meaning == _OF_CHAT and self._command == "chat"

    def _computed(self, flag: Flag, name: str, value: str) -> list[str]:
        match flag.meaning:
            case "--model":
                self._hf_file = value
            case "--prompt":
                self._has_escapes = True
            case "--system":
                return ["--system", read_setting(Path(value), "system prompt", self._encoding).strip("\n")]
            case "--api-key":
                lines = map(str.strip, read_setting(Path(value), "file of keys", self._encoding).splitlines())
                keys = [line for line in lines if line and not line.startswith("#")] or [""]
                return [word for key in keys for word in ("--api-key", key)]
            case _:
                return _template_switches(name, value)
        return []


def _alias(flag: Flag, name: str, value: str) -> list[str]:
    if isinstance(flag.meaning, Mapping) and value not in flag.meaning:
        raise InputError(f"{name} must be {' or '.join(flag.meaning)}, not {value!r}.")
    words = flag.meaning[value] if isinstance(flag.meaning, Mapping) else flag.meaning
    return [value if word == "{}" else word for word in words.split()]


def _template_switches(name: str, value: str) -> list[str]:
    given = None
    with suppress(ValueError, RecursionError):
        given = json.loads(value)
    if not isinstance(given, dict) or given.keys() - {"enable_thinking", "reasoning_effort"}:
        raise InputError(
            f"{name} may set only enable_thinking and reasoning_effort, as JSON: leave out the rest."
        )
    think = {"True": ["--think"], "False": ["--no-think"]}.get(str(given.get("enable_thinking")).title(), [])
    return think + ["--reasoning-effort", str(given.get("reasoning_effort"))] * ("reasoning_effort" in given)
