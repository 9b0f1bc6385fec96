"""A command that catches what the parser would misread, and groups its options in its help."""

import os
from collections import Counter, deque
from itertools import pairwise, takewhile
from typing import Any

from typer.core import TyperCommand

from draftline.commands.pasted import Pasted
from draftline.errors import InputError, suggestion

# Giving one of these twice would drop the user's own words. Of any other option, the last one wins.
_ONCE = ("prompt", "file", "system", "prompt_template")

_COMMON = ("profile", "model", "draft", "files", "system", "max_tokens", "temperature", "ctx_size", "json")


class CarefulCommand(TyperCommand):
    """Catches a long option with one dash, an easy slip beside `-md`: `-seed 5` would parse as `-s eed 5`."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Common options": []}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                kind = "Arguments" if parameter.param_type_name == "argument" else "Other"
                title = getattr(parameter, "rich_help_panel", None) or kind
                groups.setdefault("Common options" if parameter.name in _COMMON else title, []).append(record)
        for title, records in groups.items():
            if records:
                with formatter.section(title):
                    formatter.write_dl(records)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = {
            flag: parameter
            for parameter in self.get_params(ctx)
            for flag in (*parameter.opts, *parameter.secondary_opts)
            if flag.startswith("-")
        }
        if ctx.resilient_parsing:  # The shell is completing a word.
            return super().parse_args(ctx, args)
        words = [part for word in args for part in word.split("=", 1)]
        pasted = Pasted(self.name or "", options, dict(pairwise(words)).get("--encoding"))
        rest = deque(args)
        parts: list[list[str]] = []
        given: Counter[str | None] = Counter()
        while rest and rest[0] != "--":
            flag, equals, value = (word := rest.popleft()).partition("=")
            if flag in options:
                given[options[flag].name] += 1
                if flag == "--prompt-cache" and rest and rest[0].endswith((".bin", ".cache", ".session")):
                    raise InputError(f"--prompt-cache keeps its own files here: leave out {rest[0]}.")
                if getattr(options[flag], "is_flag", False) or not (equals or rest):
                    parts.append([word])
                else:
                    parts.append([flag, value if equals else rest.popleft()])
                    if options[flag].name == "files":
                        parts += ([flag, name] for name in _more_files(rest))
            elif not word.startswith("-") or len(word) == 1 or (word[:2] in options and word[2:].isdecimal()):
                parts.append([word])
            elif len(flag.split()) > 1:
                raise InputError("Text that starts with a dash is read as an option: put -- before it.")
            elif (ours := pasted.translated(word, rest)) is not None:
                rest.extendleft(reversed(ours))
            else:
                raise self._unknown(ctx, flag, options)
        for name in _ONCE:
            if given[name] > 1:
                raise InputError(
                    f"--{name.replace('_', '-')} is given twice, and one would be lost: join them into one."
                )
        pasted.finished(parts)
        return super().parse_args(ctx, [*(word for part in parts for word in part), *rest])

    def _unknown(self, ctx: Any, flag: str, options: dict[str, Any]) -> InputError:
        commands = getattr(ctx.find_root().command, "commands", {})
        others = [name for name, other in commands.items() if any(flag in one.opts for one in other.params)]
        if flag in ("-p", "--prompt") and self.name == "chat":
            return InputError(f"{flag} is not an option of chat: for a system prompt, use --system.")
        if others:
            return InputError(
                f"{flag} is not an option of {self.name}, only of {', '.join(others)}: leave it out."
            )
        return InputError(
            f"{flag} is not an option: {suggestion(flag, options, f'see `{ctx.command_path} --help`')}"
        )


def _more_files(rest: deque[str]) -> list[str]:
    """Takes the names that follow `-f FILE`, as the shell leaves them after expanding `-f *.py`."""
    bare = [*takewhile(lambda word: not word.startswith("-"), rest)]
    names = [*takewhile(os.path.lexists, bare)]
    if not any(map(os.path.isfile, names)):
        return []
    if len(bare) > len(names) + 1:
        raise InputError(
            f"{names[0]} could be another file for -f, or the prompt's first word: put the prompt in quotes."
        )
    return [rest.popleft() for _ in names]
