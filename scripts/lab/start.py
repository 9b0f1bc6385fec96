"""`scripts/bench start`: from Enter to the first token, with the models loaded already and without."""

import json
import statistics
import subprocess
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

import typer

from draftline.bench import peer as peers
from draftline.commands.options import for_engine, with_options
from draftline.commands.terminal.reporter import TerminalReporter
from draftline.engine.engine import Engine, pull
from draftline.errors import RunError
from draftline.settings.resolve import resolve
from draftline.settings.schema import Settings
from draftline.storage import sockets
from lab.fresh import own_warm_models, run_command

_PROMPT = "Why is the sky blue?"


@with_options(["model", "draft", "threads"])
def start(
    profile: str | None,
    flags: dict[str, object],
    peer: Annotated[list[str] | None, typer.Option(metavar="NAME=COMMAND", help="As for bench.")] = None,
    repeats: Annotated[int, typer.Option(min=1, help="Turns that each figure is the median of.")] = 7,
) -> None:
    """Print the seconds until the first token of a short prompt, with every file already in memory.

    `cold` starts the background process, `warm` finds it running, and `alone` has --keep-alive 0. `reading`
    is how long a warm model takes to read the prompt, by its own clock. No prompt is cached.
    """
    reporter, options = TerminalReporter(), for_engine(flags)
    settings = replace(resolve(profile, flags), seed=1, temperature=0)
    commands = peers.filled_in(peers.parse_commands(peer or ()), *pull(profile, reporter=reporter, **options))
    with Engine(profile, reporter=reporter, **options) as engine:
        tokens = engine.tokenize(_PROMPT)
    warm, alone = (
        [*run_command(profile, {**options, "keep_alive": kept}), "--temp=0", "-n", "8", _PROMPT]
        for kept in ("1h", 0)
    )

    def turn() -> dict[str, float]:
        sockets.ask_all("stop")
        seconds = {"cold": _ours(warm), "warm": _ours(warm)}
        reply = subprocess.check_output([*warm, "--json", "--no-stats"], stdin=subprocess.DEVNULL)
        seconds |= {"reading": json.loads(reply)["prompt_seconds"]}
        sockets.ask_all("stop")
        seconds["alone"] = _ours(alone)
        for name, command in commands.items():
            seconds[name], seconds[f"{name}, running"] = _theirs(name, command, settings, tokens)
        return seconds

    with own_warm_models():
        first, *turns = [turn() for _ in range(repeats + 1)]  # The first only warms the caches.
    print(json.dumps({name: round(statistics.median(one[name] for one in turns), 3) for name in first}))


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


def _theirs(name: str, command: Sequence[str], settings: Settings, tokens: list[int]) -> tuple[float, float]:
    """Returns the seconds from starting the peer, and those of the same request once it is running."""
    began = time.perf_counter()
    with peers.running(name, command, settings, lambda _: tokens) as running:
        running.run(_PROMPT, 1)
        first = time.perf_counter()
        running.run(_PROMPT, 1)
        return first - began, time.perf_counter() - first
