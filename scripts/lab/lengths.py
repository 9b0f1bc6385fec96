"""`scripts/bench lengths`: `auto` against fixed lengths, taking turns round by round.

A shared machine's speed drifts within seconds, which hides a difference of a few percent between whole
answers.
"""

import json
import time
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from draftline.bench.prompts import read_prompts
from draftline.bench.run import USUAL_TOKENS
from draftline.bench.systems import AUTO, PLAIN
from draftline.commands.options import whole_numbers, with_options
from draftline.commands.terminal.reporter import TerminalReporter
from draftline.engine.engine import Engine
from draftline.settings.resolve import resolve
from draftline.settings.schema import MAX_DRAFT
from lab.fresh import PAIR_OPTIONS


@with_options([*(name for name in PAIR_OPTIONS if name != "json"), "ctx_size", "drafters"])
def lengths(
    profile: str | None,
    flags: dict[str, object],
    prompts: Annotated[Path, typer.Argument(metavar="FILE", help="As for `draftline bench`.")],
    fixed: Annotated[str, typer.Option(metavar="N,N", help="The lengths to try.")] = "1,2,3,4",
) -> None:
    """Print tokens a second.

    Each way loads the pair once, and knows at each answer what a new command would.
    """
    reporter, settings = TerminalReporter(), resolve(profile, flags)
    settings = replace(settings, seed=1, max_tokens=settings.max_tokens or USUAL_TOKENS)
    ways: dict[str, dict[str, object]] = {AUTO: {}, PLAIN: {"strategy": "off"}}
    ways |= {
        f"fixed {n}": {"draft_max": n} for n in (whole_numbers(fixed, "--fixed", MAX_DRAFT) if fixed else ())
    }
    seconds, tokens, cases = dict.fromkeys(ways, 0.0), dict.fromkeys(ways, 0), read_prompts(prompts)
    passes = dict.fromkeys(ways, 0)
    with ExitStack() as loaded, reporter.progress("Measuring") as advance:
        engines = {name: loaded.enter_context(Engine.from_settings(settings, reporter)) for name in ways}
        for done, case in enumerate(cases):
            advance(done, len(cases))
            outputs = {}
            for name, engine in engines.items():
                pair = engine._pair
                pair.loop.close()  # This thread steps the scheduler itself.
                pair.planner.start_from(pair.planner.priors)
                outputs[name] = engine._prepare(case.prompt, ways[name])
                pair.scheduler.submit(outputs[name].job)
                while not outputs[name].tally.passes and not outputs[name].has_ended:
                    pair.scheduler.step()
            while writing := [name for name in ways if not outputs[name].has_ended]:
                name = min(writing, key=lambda name: len(outputs[name].job.history))
                began = time.perf_counter()
                engines[name]._pair.scheduler.step()
                seconds[name] += time.perf_counter() - began
            for name, engine in engines.items():
                if isinstance(error := outputs[name].outcome, BaseException):
                    raise error
                tokens[name] += len(outputs[name].tokens) - 1
                passes[name] += len(outputs[name].tally.passes) - 1
                while engine._pair.scheduler.has_work:
                    engine._pair.scheduler.step()
    print(json.dumps({name: round(tokens[name] / seconds[name], 2) for name in ways}))
    reporter.aside(
        "Tokens a pass: " + ", ".join(f"{name} {tokens[name] / passes[name]:.2f}" for name in ways)
    )
