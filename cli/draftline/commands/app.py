"""The `draftline` command. Commands import what they need when they run, which keeps `--help` quick."""

from typing import Annotated

import typer

from draftline.commands.bench import bench
from draftline.commands.parsing import CarefulCommand
from draftline.commands.pull import pull
from draftline.commands.run import run

app = typer.Typer(add_completion=False, context_settings={"help_option_names": ["-h", "--help"]})
app.command(cls=CarefulCommand)(run)
app.command(cls=CarefulCommand)(pull)
app.command(cls=CarefulCommand)(bench)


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
