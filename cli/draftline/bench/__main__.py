"""`scripts/bench`."""

import sys

import typer

from draftline.bench.accuracy import accuracy
from draftline.bench.cost import cost
from draftline.bench.random_model import random_model
from draftline.bench.speed import speed
from draftline.commands.failures import exit_status

app = typer.Typer(add_completion=False, help="draftline's benchmarks. Run them on an idle machine.")
app.command()(speed)
app.command()(cost)
app.command()(accuracy)
app.command()(random_model)

if __name__ == "__main__":
    sys.exit(exit_status(app, "scripts/bench", sys.argv[1:]))
