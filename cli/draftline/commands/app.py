"""The `draftline` command. Commands import what they need when they run, which keeps `--help` quick."""

import sys
from typing import Annotated, NoReturn

import typer

from draftline.commands.failures import exit_status
from draftline.commands.pull import pull
from draftline.commands.run import run

app = typer.Typer(add_completion=False, context_settings={"help_option_names": ["-h", "--help"]})
app.command()(run)
app.command()(pull)


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"draftline {version('draftline')}")
        raise typer.Exit


@app.callback()
def _about(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Speculative decoding for local models: the same answer, much sooner."""


def main() -> NoReturn:
    sys.exit(exit_status(app, "draftline", sys.argv[1:]))
