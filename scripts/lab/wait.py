"""`scripts/bench wait`: from Enter to the last token, for a short question, a document and an edit."""

import json
import statistics
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Annotated

import typer

from draftline.bench import peer as peers
from draftline.bench.prompts import built_in
from draftline.bench.run import USUAL_TOKENS, interleave, warm_up
from draftline.bench.systems import Sample
from draftline.commands.options import for_engine, with_options
from draftline.commands.terminal.reporter import TerminalReporter
from draftline.engine.engine import Engine, pull
from draftline.errors import InputError
from draftline.settings.resolve import resolve
from draftline.settings.schema import Settings
from lab.documents import QUESTIONS, asking, document_of
from lab.fresh import PAIR_OPTIONS, OneShot, own_warm_models, run_command

_WAYS: dict[str, dict[str, object]] = {
    "warm": {"keep_alive": "1h"},
    "auto": {},
    "off": {"strategy": "off"},
    "stock": {"strategy": "off", "kernels": "off", "instruction_set": "auto"},
}
_DOCUMENT_ANSWER = 20


class _StartedPeer:
    """Implements `bench.systems.System`. The peer is started anew for each answer, as our command is."""

    def __init__(
        self, name: str, command: Sequence[str], settings: Settings, tokenize: Callable[[str], list[int]]
    ) -> None:
        self.name, self._command, self._settings, self._tokenize = name, command, settings, tokenize
        self.waits: list[float] = []
        self.starts: list[float] = []
        self.peaks: list[int] = []

    def run(self, prompt: str, max_tokens: int) -> Sample:
        tokens, began = self._tokenize(prompt), time.perf_counter()
        with peers.running(self.name, self._command, self._settings, lambda _: tokens) as peer:
            self.starts.append(time.perf_counter() - began)
            sample = peer.run(prompt, max_tokens)
            self.waits.append(time.perf_counter() - began)
            self.peaks.append(peer.peak_memory() or 0)
        return sample

    def peak_memory(self) -> int | None:
        return max(self.peaks, default=None)


@with_options([*(name for name in PAIR_OPTIONS if name != "json"), "ctx_size", "think"])
def wait(
    profile: str | None,
    flags: dict[str, object],
    peer: Annotated[list[str] | None, typer.Option(metavar="NAME=COMMAND", help="As for bench.")] = None,
    ways: Annotated[str, typer.Option(help="Ours. stock is --kernels off --strategy off.")] = ",".join(_WAYS),
    document: Annotated[int, typer.Option(min=0, help="Tokens in the long prompt. 0 skips it.")] = 4000,
    repeats: Annotated[int, typer.Option(min=1, help="Turns at each short prompt.")] = 3,
) -> None:
    """Print a line of JSON for each prompt and system. Every answer comes from a new process.

    `first_token` and `whole` are seconds from Enter, so they count loading the model, for peers too. A peer's
    `whole_if_running` leaves its start out. Our way `warm` finds its models loaded, and its memory is only
    the command's own. Files are in memory already, and no prompt is cached.
    """
    if not {*ways.split(",")} <= _WAYS.keys():
        raise InputError(f"--ways {ways} names an unknown way: choose from {', '.join(_WAYS)}.")
    reporter, options = TerminalReporter(), for_engine(flags) | {"seed": 1}
    settings = replace(resolve(profile, flags), seed=1)
    length = settings.max_tokens or USUAL_TOKENS
    options.pop("max_tokens", None)
    commands = peers.filled_in(peers.parse_commands(peer or ()), *pull(profile, reporter=reporter, **options))
    edit = next(case.prompt for case in built_in() if case.kind == "editing")
    cases = {"short": ("Why is the sky blue?", length, repeats), "edit": (edit, length, repeats)}
    with Engine(profile, reporter=reporter, **options, strategy="off") as engine:
        if document:
            prompt = asking(document_of(document, engine.count_tokens), QUESTIONS[0])
            cases["document"] = prompt, min(_DOCUMENT_ANSWER, length), 1
        settings = engine.with_model_defaults(settings)
        tokens = {prompt: engine.tokenize(prompt) for prompt, *_ in cases.values()}
    ours = [OneShot(name, run_command(profile, options | _WAYS[name])) for name in ways.split(",")]
    systems: list[OneShot | _StartedPeer] = [
        *ours,
        *(_StartedPeer(*named, settings, tokens.__getitem__) for named in commands.items()),
    ]
    with own_warm_models():
        warm_up(ours)
        for case, (prompt, most, turns) in cases.items():
            with reporter.progress(f"Measuring {case}") as advance:
                samples = interleave(systems, [prompt] * turns, most, advance)
            for system, own in zip(systems, samples, strict=True):
                print(json.dumps({"case": case, "system": system.name, **_medians(system, own)}), flush=True)


def _medians(system: OneShot | _StartedPeer, samples: Sequence[Sample]) -> dict[str, float]:
    """Sums up the system's latest answers, which are `samples`."""
    turns = []
    for at, one in enumerate(samples, -len(samples)):
        turn = {
            "prompt_tokens": one.prompt_tokens,
            "tokens": one.generated_tokens,
            "first_token": system.waits[at] - one.decode_seconds,
            "tokens_per_second": one.decode_seconds and (one.generated_tokens - 1) / one.decode_seconds,
            "whole": system.waits[at],
            "peak_gb": system.peaks[at] / 1e9,
        }
        if isinstance(system, _StartedPeer):
            turn["whole_if_running"] = system.waits[at] - system.starts[at]
        turns.append(turn)
    return {name: round(statistics.median(turn[name] for turn in turns), 2) for name in turns[0]}
