"""`scripts/bench workers`: a main model on workers of this machine, behind a slow network or none."""

import json
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from draftline.bench import peer as peers
from draftline.bench.prompts import read_prompts
from draftline.bench.report import report_on
from draftline.bench.run import USUAL_TOKENS, interleave, warm_up
from draftline.bench.systems import AUTO, PLAIN, Ours
from draftline.commands.options import for_engine, with_options
from draftline.commands.terminal.bench_report import show
from draftline.commands.terminal.reporter import TerminalReporter
from draftline.engine.engine import Engine, pull
from draftline.settings.resolve import resolve
from lab.fresh import PAIR_OPTIONS
from lab.loopback_workers import LoopbackWorker, Proxy

_EARLIER_PROMPT = "How does a bicycle's gear work?"


@with_options([*PAIR_OPTIONS, "gpu_layers"])
def workers(
    profile: str | None,
    flags: dict[str, object],
    prompts: Annotated[Path, typer.Argument(metavar="FILE", help="As for `draftline bench`.")],
    count: Annotated[int, typer.Option(min=1, max=8, help="How many workers to start.")] = 2,
    delay: Annotated[float, typer.Option(min=0, help="Milliseconds that a proxy adds each way.")] = 0,
    peer: Annotated[
        list[str] | None, typer.Option(metavar="NAME=COMMAND", help="As for bench. {rpc} is the workers.")
    ] = None,
) -> None:
    """Compare auto and off on workers. With --gpu-layers, compare both with --kernels off too."""
    reporter, options = TerminalReporter(), for_engine(flags)
    settings, cases = replace(resolve(profile, flags), seed=1), read_prompts(prompts)
    options.pop("max_tokens", None)
    commands = peers.filled_in(peers.parse_commands(peer or ()), *pull(profile, reporter=reporter, **options))
    with ExitStack() as running:
        started = [running.enter_context(closing(LoopbackWorker())) for _ in range(count)]
        rpc = ",".join(
            running.enter_context(closing(Proxy(one.port, delay / 1e3))).address if delay else one.address
            for one in started
        )
        ours = []
        for kernels in ("auto", "off") if settings.gpu_layers else ("auto",):
            load = partial(Engine, profile, reporter=reporter, **options, rpc=rpc, kernels=kernels, seed=1)
            with load() as earlier:  # What `auto` learns of these workers is kept for the next engine.
                earlier.generate(_EARLIER_PROMPT, max_tokens=USUAL_TOKENS)
            engine = running.enter_context(load())
            suffix = ", --kernels off" if kernels == "off" else ""
            ours += [Ours(PLAIN + suffix, engine, {"strategy": "off"}), Ours(AUTO + suffix, engine, {})]
        others = []
        for name, words in commands.items():
            command = [word.replace("{rpc}", rpc) for word in words]
            others.append(running.enter_context(peers.running(name, command, settings, engine.tokenize)))
        warm_up([*ours, *others])
        length = settings.max_tokens or USUAL_TOKENS
        with reporter.progress("Measuring") as advance:
            samples = interleave([*ours, *others], [case.prompt for case in cases], length, advance)
        report = report_on(ours, others, samples, [case.kind for case in cases], length, changed=False)
    if settings.json:
        print(json.dumps(asdict(report)))
    else:
        show(report)
