"""`scripts/bench start`: from Enter to the first token, for a warm command and for a starting peer."""

import json
import statistics
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Annotated

import typer

from draftline.bench import peer as peers
from draftline.commands.options import for_engine, with_options
from draftline.commands.terminal.reporter import TerminalReporter
from draftline.engine.engine import Engine, pull
from draftline.errors import RunError
from draftline.settings.resolve import resolve
from draftline.settings.schema import Settings
from lab.fresh import run_command

_PROMPT = "Why is the sky blue?"


@with_options(["model", "draft", "threads"])
def start(
    profile: str | None,
    flags: dict[str, object],
    peer: Annotated[list[str] | None, typer.Option(metavar="NAME=COMMAND", help="As for bench.")] = None,
    repeats: Annotated[int, typer.Option(min=1, help="Turns that each figure is the median of.")] = 7,
) -> None:
    """Print the seconds until the first token of a short prompt, with every file already in memory."""
    reporter, options = TerminalReporter(), for_engine(flags)
    settings = replace(resolve(profile, flags), seed=1, temperature=0)
    commands = peers.filled_in(peers.parse_commands(peer or ()), *pull(profile, reporter=reporter, **options))
    with Engine(profile, reporter=reporter, **options) as engine:
        tokens = engine.tokenize(_PROMPT)
    timers: dict[str, Callable[[], float]] = {
        "draftline": partial(_ours, [*run_command(profile, options), "--temp=0", "-n", "8", _PROMPT]),
        **{name: partial(_theirs, name, command, settings, tokens) for name, command in commands.items()},
    }
    # The first turn only warms the caches, so it is dropped.
    _, *turns = [{name: timer() for name, timer in timers.items()} for _ in range(repeats + 1)]
    print(json.dumps({name: round(statistics.median(turn[name] for turn in turns), 3) for name in timers}))


def _ours(command: Sequence[str]) -> float:
    began = time.perf_counter()
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as child:
        assert child.stdout
        child.stdout.peek(1)  # type: ignore[attr-defined]
        seconds = time.perf_counter() - began
        _, said = child.communicate()
    if child.returncode:
        raise RunError(f"draftline failed: {said.decode(errors='replace').strip()}")
    return seconds


def _theirs(name: str, command: Sequence[str], settings: Settings, tokens: list[int]) -> float:
    began = time.perf_counter()
    with peers.running(name, command, settings, lambda _: tokens) as running:
        running.run(_PROMPT, 1)
        return time.perf_counter() - began
