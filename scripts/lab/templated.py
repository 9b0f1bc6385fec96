"""`scripts/bench templated`: what drafting from earlier answers gains when every prompt has one template."""

import json
import tomllib
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

import typer

from draftline.bench.run import USUAL_TOKENS, interleave, warm_up
from draftline.bench.systems import Sample
from draftline.commands.options import for_engine, with_options
from draftline.commands.terminal.reporter import TerminalReporter
from draftline.engine.engine import Engine
from draftline.errors import RunError
from lab.fresh import PAIR_OPTIONS


@dataclass
class _Way:
    """Implements `bench.systems.System`, but keeps all that its engine learns from one prompt to the next."""

    name: str
    engine: Engine
    owner: str | None

    def run(self, prompt: str, max_tokens: int) -> Sample:
        handle = self.engine.submit(prompt, owner=self.owner, max_tokens=max_tokens)
        reply = handle.result()
        times = reply.prompt_tokens, reply.prompt_seconds, reply.decode_seconds
        return Sample(
            reply.text, reply.generated_tokens, *times, reply.tokens, handle.output.tally.passes[1:]
        )

    def peak_memory(self) -> None:
        return None


@with_options([name for name in PAIR_OPTIONS if name != "json"])
def templated(
    profile: str | None,
    flags: dict[str, object],
    rows: Annotated[int, typer.Option(min=1, max=16, help="Requests in each job.")] = 16,
) -> None:
    """Print the passes and seconds of two jobs, one request at a time, with and without earlier answers.

    Each way has an engine of its own, and they take turns at each row. A job starts with no earlier answers.
    `without` carries no text from row to row, so it starts each with an empty phrase pool too.
    """
    reporter = TerminalReporter()
    options = {"max_tokens": USUAL_TOKENS, **for_engine(flags), "seed": 1, "prompt_cache": False}
    table = tomllib.loads(Path(__file__).with_name("templated_jobs.toml").read_text(encoding="utf-8"))
    length, results = int(str(options["max_tokens"])), {}
    with ExitStack() as running:
        engines = [running.enter_context(Engine(profile, reporter=reporter, **options)) for _ in range(2)]
        warm_up([_Way("warming up", engine, None) for engine in engines])
        for job, template in table["jobs"].items():
            ways = [_Way("without", engines[0], None), _Way("with", engines[1], job)]
            with reporter.progress(f"Measuring {job}") as advance:
                samples = interleave(ways, [*map(template.format, table["rows"][:rows])], length, advance)
            if any(one.tokens != other.tokens for one, other in zip(*samples, strict=True)):
                raise RunError("The texts differ, so the times cannot be compared: see `draftline check`.")
            without, with_ = map(_totals, samples)
            gain = {name: round(without[name] / with_[name], 2) for name in with_ if with_[name]}
            tokens = sum(one.generated_tokens for one in samples[0])
            results[job] = {"tokens": tokens, "without": without, "with": with_, "without / with": gain}
    print(json.dumps(results))


def _totals(samples: Sequence[Sample]) -> dict[str, float]:
    return {
        "passes": sum(len(one.passes) for one in samples),
        "tokens_in_passes": sum(each.width for one in samples for each in one.passes),
        "writing_seconds": round(sum(one.decode_seconds for one in samples), 3),
        "whole_seconds": round(sum(one.prompt_seconds + one.decode_seconds for one in samples), 3),
    }
