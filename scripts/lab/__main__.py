"""`scripts/bench`."""

import sys

import typer

from draftline.commands.failures import exit_status
from lab.accuracy import accuracy
from lab.agent import agent
from lab.article import article
from lab.barriers import barriers
from lab.batching import batching
from lab.clients import clients
from lab.copied import copy
from lab.cost import cost
from lab.disk import disk
from lab.draft_step import draft_step
from lab.edit import edit
from lab.fast_device import fast_device
from lab.fit import fit
from lab.flat import flat
from lab.fresh import fresh
from lab.lengths import lengths
from lab.load_test import load_test
from lab.long_context import long_context
from lab.overhead import overhead
from lab.picture import picture
from lab.random_model import random_model
from lab.reference import reference
from lab.rows import rows
from lab.schemas import schemas
from lab.soak import soak
from lab.start import start
from lab.templated import templated
from lab.wait import wait
from lab.workers import workers

app = typer.Typer(add_completion=False, help="draftline's benchmarks. Run them on an idle machine.")
_MEASURING = (
    cost,
    barriers,
    fresh,
    wait,
    long_context,
    lengths,
    batching,
    clients,
    agent,
    workers,
    disk,
    edit,
    copy,
    templated,
    rows,
    start,
    draft_step,
    accuracy,
    overhead,
    fast_device,
    flat,
    fit,
    schemas,
)
for command in (*_MEASURING, random_model, article, soak, load_test, picture, reference):
    app.command()(command)

if __name__ == "__main__":
    sys.exit(exit_status(app, "scripts/bench", sys.argv[1:]))
