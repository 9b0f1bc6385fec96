"""The `draftline` command. Commands import what they need when they run, which keeps `--help` quick."""

from collections.abc import Sequence
from importlib import import_module
from typing import Annotated

import typer

from draftline import __version__
from draftline.commands.parsing import CarefulCommand
from draftline.commands.plain_values import PlainGroup

_MODULES = {
    "run": "run",
    "chat": "chat.command",
    "batch": "batch",
    "serve": "serve",
    "ps": "warm",
    "stop": "warm",
    "pull": "pull",
    "check": "check",
    "bench": "bench",
    "worker": "worker",
    "profiles": "profiles",
    "models": "models",
}


def app_for(arguments: Sequence[str] = ()) -> typer.Typer:
    """Returns an app with only the command that `arguments` start with, or else with every command."""
    named = [name for name in arguments[:1] if name in _MODULES]
    # Help is plain text: Typer's boxes import a Markdown parser and a highlighter, which doubles the wait.
    app = typer.Typer(
        cls=PlainGroup,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
        add_completion=not named,
    )
    app.callback()(_about)
    for name in named or _MODULES:
        command = getattr(import_module(f"draftline.commands.{_MODULES[name]}"), name)
        if isinstance(command, typer.Typer):
            app.add_typer(command)
        else:
            app.command(cls=CarefulCommand)(command)
    return app


def _print_version(asked: bool) -> None:
    if asked:
        print(f"draftline {__version__}")
        raise typer.Exit


def _about(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Speculative decoding for local models: the same answer, much sooner.

    \b
    draftline run "Why is the sky blue?"
    draftline chat -P qwen3-8b
    draftline batch prompts.txt -o answers.jsonl
    draftline serve
    """
