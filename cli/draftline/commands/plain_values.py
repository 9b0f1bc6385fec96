"""Lets text and switches reach a command unchanged.

Typer passes every value through Pydantic, and importing that would take a third of a warm command's start.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, get_type_hints

from typer.core import TyperGroup

_CONVERTERS: dict[object, Callable[[Any], object]] = {
    str | None: str,
    bool | None: bool,
    list[str] | None: lambda words: [*words] or None,
    list[Path] | None: lambda words: [*map(Path, words)] or None,
}


def skip_pydantic(command: Any, ctx: Any) -> None:
    """Any other type, such as a number with limits, is still left to Typer."""
    kinds = get_type_hints(command.callback)
    for parameter in command.get_params(ctx):
        if not parameter.required:
            convert = None if parameter.callback else _CONVERTERS.get(kinds.get(parameter.name))
            parameter.process_value = partial(_processed, parameter.process_value, convert)


def _processed(
    usual: Callable[..., object], convert: Callable[[Any], object] | None, ctx: Any, value: Any
) -> object:
    if value is None:
        return None
    return convert(value) if convert else usual(ctx, value)


class PlainGroup(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        skip_pydantic(self, ctx)
        return super().parse_args(ctx, args)
