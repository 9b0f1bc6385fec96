"""`scripts/bench flat`: the real pair, planned as if each pass of the main model took the same long time.

That is the case when weights stream from disk. Nothing waits: only the planner's clock is changed.
"""

import json
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer

from draftline.backend.context import Context
from draftline.bench.prompts import built_in, read_prompts
from draftline.bench.run import USUAL_TOKENS
from draftline.commands.bench import BENCH_OPTIONS
from draftline.commands.options import with_options
from draftline.commands.terminal.reporter import TerminalReporter
from draftline.decoding.model import Read, Rows
from draftline.drafting.planner_state import Priors
from draftline.engine.engine import Engine
from draftline.settings.resolve import resolve


class _Flat:
    """A clock on which each pass of a model takes the same time."""

    def __init__(self, model: Context, seconds: float) -> None:
        self._extend, self._seconds, self._ahead = model.extend, seconds, 0.0
        model.extend = self._timed  # type: ignore[method-assign]

    def _timed(self, reads: Sequence[Read]) -> Rows:
        began = time.perf_counter()
        logits = self._extend(reads)
        self._ahead += self._seconds - (time.perf_counter() - began)
        return logits

    def clock(self) -> float:
        return time.perf_counter() + self._ahead


@with_options(BENCH_OPTIONS)
def flat(
    profile: str | None,
    flags: dict[str, object],
    prompts: Annotated[Path | None, typer.Argument(metavar="FILE", help="As for `draftline bench`.")] = None,
    seconds: Annotated[float, typer.Option(min=0.001, max=3600, help="The cost of a pass.")] = 2.0,
) -> None:
    """Count the tokens that a pass gives where its width costs nothing."""
    cases = read_prompts(prompts) if prompts else built_in()
    settings, reporter = resolve(profile, flags), TerminalReporter()
    tokens, widths, elapsed = 0, [], 0.0
    with Engine.from_settings(replace(settings, prompt_cache=False), reporter) as engine:
        pair = engine._pair
        pair.scheduler.clock = pair.planner.clock = _Flat(pair.main, seconds).clock
        pair.planner.start_from(Priors())
        with reporter.progress("Measuring") as advance:
            for done, case in enumerate(cases):
                advance(done, len(cases))
                engine.reset()
                handle = engine.submit(case.prompt, max_tokens=settings.max_tokens or USUAL_TOKENS)
                tokens += handle.result().generated_tokens - 1
                elapsed += handle.result().decode_seconds
                widths += [one.width for one in handle.output.tally.passes[1:]]
    passes = max(len(widths), 1)
    result = {"tokens_per_pass": tokens / passes, "width": sum(widths) / passes, "seconds": elapsed / passes}
    if settings.json:
        print(json.dumps(result))
    else:
        print(
            "{tokens_per_pass:.2f} tokens a pass, from {width:.0f} rows and {seconds:.2f} s a round.".format(
                **result
            )
        )
