"""`draftline pull` downloads and converts a pair without running it."""

import json
import os
from typing import Annotated

import typer

from draftline.commands.options import for_engine, with_options
from draftline.errors import InputError


@with_options(["model", "draft", "offline", "json", "verbose"])
def pull(
    profile: str | None,
    flags: dict[str, object],
    name: Annotated[
        str | None,
        typer.Argument(metavar="NAME", help="A profile, or a model as for --model.", show_default=False),
    ] = None,
) -> None:
    """Download a main model and its draft model, convert them if need be, and print where they are.

    \b
    draftline pull llama-3.1-8b
    draftline pull -m owner/repo:Q8_0 --json
    """
    import draftline
    from draftline.commands.terminal.answer import write_answer
    from draftline.commands.terminal.reporter import TerminalReporter
    from draftline.settings.resolve import resolve

    if name is not None:
        is_profile = name.lower().endswith(".toml") or not ("/" in name or os.path.lexists(name))
        flag, is_given = ("--profile", profile is not None) if is_profile else ("--model", "model" in flags)
        if is_given:
            raise InputError(f"{name} is given beside {flag}: keep one of the two.")
        profile, flags = (name, flags) if is_profile else (profile, flags | {"model": name})
    model, draft = draftline.pull(profile, reporter=TerminalReporter(), **for_engine(flags))
    paths = {"model": str(model), "draft": draft and str(draft)}
    if resolve(profile, flags).json:
        print(json.dumps(paths), flush=True)
    else:
        write_answer(f"{role}: {path}\n" for role, path in paths.items() if path)
