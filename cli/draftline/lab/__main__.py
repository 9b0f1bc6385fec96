"""`scripts/bench`."""

import sys

import typer

from draftline.commands.failures import exit_status
from draftline.lab.accuracy import accuracy
from draftline.lab.article import article
from draftline.lab.cost import cost
from draftline.lab.draft_step import draft_step
from draftline.lab.fit import fit
from draftline.lab.flat import flat
from draftline.lab.fresh import fresh
from draftline.lab.overhead import overhead
from draftline.lab.picture import picture
from draftline.lab.random_model import random_model
from draftline.lab.reference import reference
from draftline.lab.soak import soak
from draftline.lab.start import start

app = typer.Typer(add_completion=False, help="draftline's benchmarks. Run them on an idle machine.")
_MEASURING = (cost, fresh, start, draft_step, accuracy, overhead, flat, fit)
for command in (*_MEASURING, random_model, article, soak, picture, reference):
    app.command()(command)

if __name__ == "__main__":
    sys.exit(exit_status(app, "scripts/bench", sys.argv[1:]))
