"""A command that catches what the parser would misread, and groups its options in its help."""

from collections import Counter
from typing import Any

from typer.core import TyperCommand

from draftline.errors import InputError, nearest

# Giving one of these twice would drop the user's own words. Of any other option, the last one wins.
_ONCE = ("prompt", "file", "system", "prompt_template")


class CarefulCommand(TyperCommand):
    """`-seed 5` would parse as `-s eed 5`, and one dash is an easy slip beside `-md` and `-ngl`."""

    def format_options(self, ctx: Any, formatter: Any) -> None:
        groups: dict[str, list[tuple[str, str]]] = {}
        for parameter in self.get_params(ctx):
            if record := parameter.get_help_record(ctx):
                kind = "Arguments" if parameter.param_type_name == "argument" else "Other"
                groups.setdefault(getattr(parameter, "rich_help_panel", None) or kind, []).append(record)
        for title, records in groups.items():
            with formatter.section(title):
                formatter.write_dl(records)

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        options = {
            flag: parameter
            for parameter in self.get_params(ctx)
            for flag in (*parameter.opts, *parameter.secondary_opts)
            if flag.startswith("-")
        }
        given: Counter[str | None] = Counter()
        words = iter(args)
        for word in words:
            flag, equals, _ = word.partition("=")
            if word == "--":
                break
            if flag in options:
                given[options[flag].name] += 1
                if not equals and not getattr(options[flag], "is_flag", False):
                    next(words, None)
            elif word.startswith("-") and len(flag.split()) > 1:
                raise InputError("Text that starts with a dash is read as an option: put -- before it.")
            elif (
                word.startswith("-") and len(word) > 1 and not (word[:2] in options and word[2:].isdecimal())
            ):
                raise InputError(f"{flag} is not an option: did you mean {nearest(flag, options)}?")
        for name in _ONCE:
            if given[name] > 1:
                raise InputError(
                    f"--{name.replace('_', '-')} is given twice, and one would be lost: join them into one."
                )
        return super().parse_args(ctx, args)
