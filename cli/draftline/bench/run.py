"""One whole benchmark: start the peers, measure, and report."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from draftline.bench import peer
from draftline.bench.compare import USUAL_TOKENS, affordable_tokens, interleave, warm_up
from draftline.bench.prompts import Case, built_in
from draftline.bench.report import Report, report_on
from draftline.bench.systems import Options, Ours
from draftline.engine import Engine
from draftline.reporting import Reporter
from draftline.settings.schema import Settings


def measure(
    engine: Engine,
    settings: Settings,
    ways: Mapping[str, Options],
    peer_commands: Mapping[str, Sequence[str]],
    own_cases: Sequence[Case],
    repeats: int,
    reporter: Reporter,
) -> Report:
    """`settings` are the engine's, with a seed."""
    settings, cases = engine.with_model_defaults(settings), [*(own_cases or built_in())] * repeats
    for case in cases:
        engine.tokenize(case.prompt)  # One that is too long is refused now, not minutes in.
    ours = [Ours(name, engine, {**options, "seed": settings.seed}) for name, options in ways.items()]
    with ExitStack() as running:
        peers = []
        for name, command in peer_commands.items():
            with reporter.progress(f"Starting {name}"):
                peers.append(running.enter_context(peer.running(name, command, settings, engine.tokenize)))
        with reporter.progress("Warming up"):
            warm_ups = warm_up([*ours, *peers])
        length = settings.max_tokens or (
            USUAL_TOKENS if own_cases else affordable_tokens(warm_ups, len(cases) // repeats)
        )
        with reporter.progress(f"Measuring {len(cases) * len(warm_ups)} answers") as advance:
            samples = interleave([*ours, *peers], [case.prompt for case in cases], length, advance)
        kinds = [case.kind for case in cases]
        return report_on(ours, peers, samples, kinds, length, changed=settings.accept == "lenient")
