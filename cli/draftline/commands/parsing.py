"""The class of every command: it takes llama.cpp's flags too, catches slips, and groups its help."""

import os
import re
from collections import Counter, deque
from collections.abc import Mapping
from itertools import pairwise, takewhile
from typing import Any

from typer.core import TyperCommand
from typer.main import get_group

from draftline.commands.plain_values import skip_pydantic
from draftline.errors import InputError, suggestion
from draftline.reporting import Reporter
from draftline.settings.llama_flags import llama_flags
from draftline.settings.schema import key

# Giving one of these twice would drop the user's own words. Of any other option, the last one wins.
_ONCE = ("prompt", "file", "system", "prompt_template")

_COMMON = ("profile", "model", "draft", "files", "system", "max_tokens", "temperature", "ctx_size", "json")
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "\\": "\\", "'": "'", '"': '"'}


class CarefulCommand(TyperCommand):
    """Catches a long option with one dash, an easy slip beside `-md`: `-seed 5` would parse as `-s eed 5`."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Common options": []}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                kind = "Arguments" if parameter.param_type_name == "argument" else str(self.name).title()
                title = getattr(parameter, "rich_help_panel", None) or kind
                groups.setdefault("Common options" if parameter.name in _COMMON else title, []).append(record)
        for title, records in groups.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if ctx.resilient_parsing:  # The shell is completing a word.
            return super().parse_args(ctx, args)
        skip_pydantic(self, ctx)
        params = (one for one in self.get_params(ctx) if one.param_type_name == "option")
        options = {flag: one for one in params for flag in (*one.opts, *one.secondary_opts)}
        rest = deque(args)
        encoding = dict(pairwise(part for word in args for part in word.split("=", 1))).get("--encoding")
        words: list[str] = []
        given: Counter[str | None] = Counter()
        pasted: dict[str, str] = {}
        has_prompt = False
        while rest and rest[0] != "--":
            flag, equals, value = (word := rest.popleft()).partition("=")
            flag = key(flag) if flag.startswith("--") else flag  # llama.cpp also takes underscores.
            if option := options.get(flag):
                given[option.name] += 1
                if getattr(option, "is_flag", False) or not (equals or rest):
                    words.append(flag + equals + value)
                else:
                    words += [flag, value if equals else rest.popleft()]
                if option.name == "files":
                    words += (f"--file={name}" for name in _more_files(rest, has_prompt=has_prompt))
            elif not word.startswith("-") or len(word) == 1 or (word[:2] in options and word[2:].isdecimal()):
                words.append(word)
                has_prompt |= not word.startswith("-")
            elif len(flag.split()) > 1:
                raise InputError("Text that starts with a dash is read as an option: put -- before it.")
            else:
                rest.extendleft([value] if equals else [])
                if not _take_pasted(flag, rest, pasted, encoding):
                    raise self._unknown(ctx, flag, options)
        if twice := [name for name in _ONCE if given[name] > 1]:
            raise InputError(f"--{key(twice[0])} is given twice, and one would be lost: join them into one.")
        left = super().parse_args(ctx, [*words, *rest])
        _apply_pasted(pasted, ctx.params)
        return left

    def _unknown(self, ctx: Any, flag: str, options: Mapping[str, object]) -> InputError:
        commands = getattr(ctx.find_root().command, "commands", {})
        if len(commands) == 1:  # The others were left out, to start sooner.
            from draftline.commands.app import app_for

            commands = get_group(app_for()).commands
        others = [name for name, other in commands.items() if any(flag in one.opts for one in other.params)]
        if others:
            return InputError(
                f"{flag} is not an option of {self.name}, only of {', '.join(others)}: leave it out."
            )
        return InputError(
            f"{flag} is not an option: {suggestion(flag, options, f'see `{ctx.command_path} --help`')}"
        )


def _take_pasted(name: str, rest: deque[str], pasted: dict[str, str], encoding: str | None) -> bool:
    """Returns whether a flag is llama.cpp's. An alias goes back into `rest` as ours, others into `pasted`."""
    spelling = f"{name}={rest[0]}" if rest and f"{name}={rest[0]}" in llama_flags() else name
    if not (flag := llama_flags().get(spelling)):
        return False
    if flag.kind == "not-supported":
        raise InputError(f"{name} is a flag of llama.cpp that draftline does not support: {flag.meaning}.")
    if flag.takes_value and not rest:
        raise InputError(f"{name} needs a value: give one after it.")
    value = rest.popleft() if flag.takes_value else ""
    if flag.kind in ("alias", "read"):
        rest.extendleft(reversed(flag.as_ours(value, encoding)))
    else:
        pasted[spelling] = value
    return True


def _apply_pasted(pasted: Mapping[str, str], params: dict[str, Any]) -> None:
    """Applies llama.cpp's flags that change another option's value, and names those that are dropped."""
    dropped = []
    for spelling, value in pasted.items():
        flag = llama_flags()[spelling]
        if flag.kind == "not-needed":
            dropped.append(f"{spelling} ({flag.meaning})")
        elif flag.meaning == "--model":
            if not params.get("model"):
                raise InputError("--hf-file names a file in a repo: name that with --hf-repo.")
            params["model"] = f"{params['model'].partition(':')[0]}/{value}"
        else:
            for name in filter(params.get, ("words", "prompt", "system")):
                params[name] = _unescaped(params[name])
    if dropped:
        Reporter().note(f"Not needed here, and so left out: {'; '.join(dropped)}.")


def _unescaped(text: str | list[str]) -> str | list[object]:
    if isinstance(text, str):
        return re.sub(r"\\(.)", lambda hit: _ESCAPES.get(hit[1], hit[0]), text)
    return [*map(_unescaped, text)]


def _more_files(rest: deque[str], *, has_prompt: bool) -> list[str]:
    """Takes the names that follow `-f FILE`, as the shell leaves them after expanding `-f *.py`."""
    bare = [*takewhile(lambda word: not word.startswith("-"), rest)]
    # If the prompt is elsewhere, even a name that leads to no file is meant as one, and gives an error.
    before = [*takewhile(lambda word: " " not in word or os.path.lexists(word), bare)]
    if has_prompt or len(before) < len(bare):
        return [rest.popleft() for _ in before]
    names = [*takewhile(os.path.lexists, bare)]
    if all(map(os.path.isdir, names)):
        return []
    if len(bare) > len(names) + 1:
        raise InputError(
            f"{names[0]} could be another file for -f, or the prompt's first word: put the prompt in quotes."
        )
    return [rest.popleft() for _ in names]
