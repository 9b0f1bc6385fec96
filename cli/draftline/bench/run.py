"""Runs a benchmark. The systems take turns at each prompt, so a drifting machine slows them all alike."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from itertools import count

from draftline.bench import peer
from draftline.bench.prompts import Case, built_in
from draftline.bench.report import Report, report_on
from draftline.bench.systems import Options, Ours, Sample, System
from draftline.engine.engine import Engine
from draftline.reporting import Advance, Reporter
from draftline.settings.schema import Settings

USUAL_TOKENS = 96

_FEWEST_TOKENS, _BUDGET_SECONDS = 16, 300
# This prompt shares no phrases with later ones, so a peer can learn nothing useful from it.
_WARM_UP, _WARM_UP_TOKENS = "Count to ten.", 6
_ENOUGH_ANSWERS, _MOST_SECONDS = 10, 600
"""Without --repeats, rounds are added only below this many answers each, and within this much time."""


def measure(
    engine: Engine,
    settings: Settings,
    ways: Mapping[str, Options],
    peer_commands: Mapping[str, Sequence[str]],
    own_cases: Sequence[Case],
    repeats: int | None,
    reporter: Reporter,
) -> Report:
    """Run the benchmark. `settings` are the engine's, with a seed.

    Without `repeats`, rounds are added while the result is undecided, within the limits above.
    """
    settings = engine.with_model_defaults(settings)
    cases = [*(own_cases or built_in())] * (repeats or 1)
    for case in cases:
        engine.tokenize(case.prompt)  # This refuses a prompt that is too long now, not minutes later.
    ours = [Ours(name, engine, {**options, "seed": settings.seed}) for name, options in ways.items()]
    with ExitStack() as running:
        peers = []
        for name, command in peer_commands.items():
            with reporter.progress(f"Starting {name}"):
                peers.append(running.enter_context(peer.running(name, command, settings, engine.tokenize)))
        with reporter.progress("Warming up"):
            warm_ups = warm_up([*ours, *peers])
        length = settings.max_tokens or (
            USUAL_TOKENS if own_cases else affordable_tokens(warm_ups, len(cases) // (repeats or 1))
        )
        samples: list[list[Sample]] = [[] for _ in warm_ups]
        for rounds in count(1):
            label = f"Measuring {len(cases) * len(warm_ups)} {'more ' if rounds > 1 else ''}answers"
            with reporter.progress(label) as advance:
                new = interleave([*ours, *peers], [case.prompt for case in cases], length, advance)
            samples = [[*before, *more] for before, more in zip(samples, new, strict=True)]
            kinds = [case.kind for case in cases] * rounds
            report = report_on(ours, peers, samples, kinds, length, changed=settings.accept == "lenient")
            spent = sum(one.prompt_seconds + one.decode_seconds for own in samples for one in own)
            is_affordable = spent * (rounds + 1) / rounds < _MOST_SECONDS and report.answers < _ENOUGH_ANSWERS
            if report.is_decided or repeats or not is_affordable:
                break
    return report


def warm_up(systems: Sequence[System]) -> list[Sample]:
    """An untimed first turn pages the weights in."""
    return [system.run(_WARM_UP, _WARM_UP_TOKENS) for system in systems]


def affordable_tokens(warm_ups: Sequence[Sample], prompts: int) -> int:
    """Returns the answer length, in tokens, at which a run should take a few minutes."""
    seconds = prompts * sum(one.decode_seconds / max(one.generated_tokens - 1, 1) for one in warm_ups)
    return max(int(min(USUAL_TOKENS, _BUDGET_SECONDS / max(seconds, 1e-9))), _FEWEST_TOKENS)


def interleave(
    systems: Sequence[System], prompts: Sequence[str], max_tokens: int, advance: Advance
) -> list[list[Sample]]:
    """Returns a list for each system, with one sample for each prompt."""
    samples: list[list[Sample]] = [[] for _ in systems]
    for turn, prompt in enumerate(prompts):
        for step in range(len(systems)):
            advance(turn * len(systems) + step, len(prompts) * len(systems))
            index = (turn + step) % len(systems)  # The systems take turns to go first.
            samples[index].append(systems[index].run(prompt, max_tokens))
    return samples
