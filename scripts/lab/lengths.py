"""`scripts/bench lengths`: `auto` against fixed lengths, taking turns round by round.

A shared machine's speed drifts within seconds, which hides a difference of a few percent between whole
answers.
"""

import json
import time
from contextlib import ExitStack, closing
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from draftline.bench.compare import USUAL_TOKENS
from draftline.bench.prompts import read_prompts
from draftline.bench.systems import AUTO, PLAIN
from draftline.commands.options import whole_numbers, with_options
from draftline.commands.terminal.reporter import TerminalReporter
from draftline.engine.request import Request
from draftline.engine.runtime import Runtime
from draftline.settings.resolve import request_settings, resolve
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
        runtimes = {name: loaded.enter_context(closing(Runtime(settings, reporter))) for name in ways}
        for done, case in enumerate(cases):
            advance(done, len(cases))
            answers = {}
            for name, runtime in runtimes.items():
                runtime.passes.close()  # This thread steps the scheduler itself.
                if runtime.memory and runtime.planner.state.main.timed:
                    runtime.memory.keep(runtime.planner.state.saved())
                    runtime.planner.start_from(runtime.memory.recall())
                answers[name] = runtime.prepare(
                    Request.of(case.prompt, request_settings(settings, ways[name]))
                )
                answers[name].waits_for_reader = False
                runtime.scheduler.submit(answers[name].job)
                while not answers[name].tally.passes and not answers[name].has_ended:
                    runtime.scheduler.step()
            while writing := [name for name in ways if not answers[name].has_ended]:
                name = min(writing, key=lambda name: len(answers[name].job.history))
                began = time.perf_counter()
                runtimes[name].scheduler.step()
                seconds[name] += time.perf_counter() - began
            for name, runtime in runtimes.items():
                tokens[name] += answers[name].result().generated_tokens - 1
                passes[name] += answers[name].result().rounds
                while runtime.scheduler.has_work:
                    runtime.scheduler.step()
    print(json.dumps({name: round(tokens[name] / seconds[name], 2) for name in ways}))
    reporter.aside(
        "Tokens a pass: " + ", ".join(f"{name} {tokens[name] / passes[name]:.2f}" for name in ways)
    )
