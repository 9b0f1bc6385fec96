"""`scripts/bench draft-step`: a draft model's step, with its whole vocabulary and with the short list."""

import json
import statistics
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Annotated

import typer

from draftline.backend.solo import Solo
from draftline.commands.options import with_options
from draftline.commands.terminal.reporter import TerminalReporter
from draftline.drafting.drafters.likely_tokens import LikelyTokens
from draftline.placement.format_costs import time_pass
from draftline.placement.loading import Loader
from draftline.placement.pair import fetch_pair
from draftline.settings.resolve import resolve

_CONTEXT = 100


@with_options(["threads", "instruction_set"])
def draft_step(
    profile: str | None,
    flags: dict[str, object],
    models: Annotated[list[str], typer.Argument(metavar="SPEC...", help="Quants of a draft model.")],
    repeats: Annotated[int, typer.Option(min=1, help="Turns that each figure is the median of.")] = 21,
) -> None:
    """Print the milliseconds of a one-token pass of each model. They take turns."""
    reporter = TerminalReporter()
    with ExitStack() as opened:
        steps = {}
        for name in models:
            settings = replace(resolve(profile, flags | {"model": name}), kernels="on", ctx_size=2 * _CONTEXT)
            pair = fetch_pair(settings, reporter, with_draft=False)
            for rows in ("whole", "short list"):
                model = opened.enter_context(closing(Solo(Loader(settings, reporter).main(pair))))
                if rows != "whole":
                    LikelyTokens(model.vocab_size, (), model.context.limit_outputs).follow(())
                model.extend(range(_CONTEXT), 0, 1)
                steps[f"{pair.main.path.name}, {rows}"] = model
        turns = [
            {name: time_pass(model, _CONTEXT, 1) for name, model in steps.items()} for _ in range(repeats)
        ]
    print(
        json.dumps({name: round(1e3 * statistics.median(turn[name] for turn in turns), 2) for name in steps})
    )
