"""`scripts/bench clients`: the server with one client against `run`, and with eight against peers."""

import json
import subprocess
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple

import httpx2
import typer

from draftline.bench import peer as peers
from draftline.bench.prompts import read_prompts
from draftline.bench.run import USUAL_TOKENS
from draftline.commands.options import for_engine, with_options
from draftline.commands.terminal.reporter import TerminalReporter
from draftline.engine.engine import pull
from draftline.settings.resolve import resolve
from draftline.settings.schema import Settings, key
from lab.fresh import PAIR_OPTIONS, command_line
from lab.load_test import text_in
from lab.loopback_server import LoopbackServer

_CLIENTS = 8


class _Answer(NamedTuple):
    text: str
    tokens: int
    seconds: float
    """The time from the first token to the last."""


@with_options([name for name in PAIR_OPTIONS if name != "json"])
def clients(
    profile: str | None,
    flags: dict[str, object],
    peer: Annotated[list[str] | None, typer.Option(metavar="NAME=COMMAND", help="As for bench.")] = None,
    rounds: Annotated[int, typer.Option(min=1, max=3, help="Each has eight new prompts.")] = 2,
) -> None:
    """Print tokens a second. Every client streams a chat completion, and the servers take turns."""
    options: dict[str, object] = {"max_tokens": USUAL_TOKENS, **for_engine(flags), "seed": 1}
    settings, reporter = resolve(profile, options), TerminalReporter()
    prompts = [case.prompt for case in read_prompts(Path(__file__).with_name("short_prompts.txt"))]
    commands = peers.filled_in(
        peers.parse_commands(peer or ()), *pull(profile, reporter=reporter, **for_engine(flags))
    )
    words = [f"--{key(name)}={value}" for name, value in options.items()]
    with ExitStack() as running, reporter.progress("Measuring"):
        ours = running.enter_context(closing(LoopbackServer(*words, *(["-P", profile] if profile else []))))
        servers = {"draftline": ours.client} | {
            name: running.enter_context(peers.running(name, command, settings, lambda _: [])).client
            for name, command in commands.items()
        }
        ask = {name: partial(_ask, client, settings) for name, client in servers.items()}
        for client in servers.values():
            _ask(client, replace(settings, max_tokens=6), "Count to ten.")
        run = partial(_run, command_line(["run", "--json", "--no-save"], profile, options))

        alone = [(run(prompt), ask["draftline"](prompt)) for prompt in prompts[-_CLIENTS:]]
        together: dict[str, list[tuple[list[_Answer], float]]] = {name: [] for name in servers}
        for at in range(rounds):
            for name in [*servers][:: -1 if at % 2 else 1]:
                together[name].append(_at_once(ask[name], prompts[at * _CLIENTS : (at + 1) * _CLIENTS]))
        again, _ = _at_once(ask["draftline"], prompts[-_CLIENTS:])
    rates = {
        name: sum(one.tokens for said, _ in own for one in said) / sum(s for _, s in own)
        for name, own in together.items()
    }
    same = sum(
        by_run.text == first.text == second.text for (by_run, first), second in zip(alone, again, strict=True)
    )
    one_client = {name: _rate([pair[at] for pair in alone]) for at, name in enumerate(("run", "serve"))}
    print(json.dumps({"one_client": one_client, "eight_clients": rates, "same_text_as_run": same}))


def _rate(said: Sequence[_Answer]) -> float:
    return sum(one.tokens - 1 for one in said) / sum(one.seconds for one in said)


def _run(command: Sequence[str], prompt: str) -> _Answer:
    reply = json.loads(subprocess.run([*command, prompt], input=b"", capture_output=True, check=True).stdout)
    return _Answer(reply["text"], reply["generated_tokens"], reply["decode_seconds"])


def _ask(client: httpx2.Client, settings: Settings, prompt: str) -> _Answer:
    names = ("temperature", "top_k", "top_p", "min_p", "seed", "max_tokens")
    body = {name: getattr(settings, name) for name in names} | {
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    body["messages"] = [{"role": "user", "content": prompt}]
    text = client.post("/v1/chat/completions", json=body).raise_for_status().text
    last = next(json.loads(line[6:]) for line in reversed(text.split("\n")) if '"timings"' in line)["timings"]
    return _Answer(
        text_in(text.replace('"content":null', '"content":""')),
        last["predicted_n"],
        last["predicted_ms"] / 1e3,
    )


def _at_once(ask: Callable[[str], _Answer], prompts: Sequence[str]) -> tuple[list[_Answer], float]:
    """Send all prompts at once. Returns the answers, and the seconds from first request to last token."""
    began = time.perf_counter()
    with ThreadPoolExecutor(len(prompts)) as pool:
        return [*pool.map(ask, prompts)], time.perf_counter() - began
