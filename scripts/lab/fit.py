"""`scripts/bench fit`: the starting values in drafting/planner_state.py and drafting/drafter_stats.py."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import numpy as np
import typer

from draftline.bench.prompts import read_prompts
from draftline.commands.options import for_engine, with_options
from draftline.commands.terminal.reporter import TerminalReporter
from draftline.drafting.calibration import Calibration, Observations, Outcome
from draftline.engine.engine import Engine

_PROMPTS = Path(__file__).with_name("fit_prompts.txt")
_TEMPERATURES = (0.0, 0.8)
_STEPS = 50
_RIDGE = 1.0  # Keeps a weight that the data say nothing about at 0.


@with_options(["model", "draft", "threads", "max_tokens"])
def fit(
    profile: str | None,
    flags: dict[str, object],
    prompts: Annotated[
        Path, typer.Argument(metavar="FILE", help="Default: our own.", show_default=False)
    ] = _PROMPTS,
) -> None:
    """Fit the calibrations by maximum likelihood, on every token that `auto` has written for some prompts."""
    reporter, cases = TerminalReporter(), read_prompts(prompts)
    seen: dict[str, list[Outcome]] = {"unread": [], "read": []}
    hits = []
    options = {"max_tokens": 64, "prompt_cache": False} | for_engine(flags)
    with Engine(profile, reporter=reporter, **options) as engine, reporter.progress("Answering") as advance:
        planner = engine._pair.planner
        for number, case in enumerate(cases):
            advance(number, len(cases))
            planner.start_from(planner.priors)
            for name, outcomes in seen.items():
                _record(getattr(planner.state, name), outcomes)
            engine.generate(case.prompt, temperature=_TEMPERATURES[number % 2], seed=number)
            hits += [stats.acceptance for stats in planner.state.drafters.values()]
    found = {name: maximum_likelihood(outcomes, planner.state.read) for name, outcomes in seen.items()} | {
        "hits": np.mean(hits, 0)
    }
    rounded = {name: np.round(numbers, 3).tolist() for name, numbers in found.items()}
    print(json.dumps(rounded | {"nodes": {name: len(outcomes) for name, outcomes in seen.items()}}))


def _record(calibration: Calibration, outcomes: list[Outcome]) -> None:
    learn = calibration.learn

    def recording(more: Sequence[Outcome]) -> None:
        outcomes.extend(outcome for outcome in more if any(outcome[0].values()))
        learn(more)

    calibration.learn = recording  # type: ignore[method-assign,assignment]


def maximum_likelihood(outcomes: Sequence[Outcome], like: Calibration) -> list[float]:
    """Fit by Newton's method. Returns the bias, followed by each drafter's `calibration.Weights`."""
    if not outcomes:
        return []
    seen = Observations(outcomes, like.columns)
    weights = np.zeros(seen.evidence.shape[1])
    for _ in range(_STEPS):
        _, slope, curvature = seen.likelihood(weights)
        # Take half steps, as whole ones can overshoot while the weights are still far off.
        weights += 0.5 * np.linalg.solve(curvature + _RIDGE * np.eye(len(weights)), slope - _RIDGE * weights)
    return list(weights.tolist())
