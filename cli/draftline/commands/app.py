"""The `draftline` command. Commands import what they need when they run, which keeps `--help` quick."""

from typing import Annotated

import typer

from draftline import __version__
from draftline.commands.batch import batch
from draftline.commands.bench import bench
from draftline.commands.chat.command import chat
from draftline.commands.check import check
from draftline.commands.models import models
from draftline.commands.parsing import CarefulCommand
from draftline.commands.profiles import profiles
from draftline.commands.pull import pull
from draftline.commands.run import run
from draftline.commands.serve import serve
from draftline.commands.warm import ps, stop
from draftline.commands.worker import worker

# Help is plain text: Typer's boxes import a Markdown parser and a highlighter, which doubles the wait.
app = typer.Typer(
    rich_markup_mode=None, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120}
)
for command in (run, chat, batch, serve, ps, stop, pull, check, bench, worker):
    app.command(cls=CarefulCommand)(command)
app.add_typer(profiles)
app.add_typer(models)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"draftline {__version__}")
        raise typer.Exit


@app.callback()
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
