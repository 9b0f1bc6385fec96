"""`scripts/bench`."""

import sys

import typer

from draftline.commands.failures import exit_status
from draftline.lab.accuracy import accuracy
from draftline.lab.cost import cost
from draftline.lab.flat import flat
from draftline.lab.overhead import overhead
from draftline.lab.random_model import random_model

app = typer.Typer(add_completion=False, help="draftline's benchmarks. Run them on an idle machine.")
app.command()(cost)
app.command()(accuracy)
app.command()(overhead)
app.command()(flat)
app.command()(random_model)

if __name__ == "__main__":
    sys.exit(exit_status(app, "scripts/bench", sys.argv[1:]))
