"""`scripts/bench agent`: a made-up coding agent's thirty turns, with side requests and a sub-agent."""

import json
import random
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing
from typing import Annotated, Any

import typer

from draftline.bench import peer as peers
from draftline.commands.options import for_engine, with_options
from draftline.commands.terminal.reporter import TerminalReporter
from draftline.engine.engine import pull
from draftline.settings.resolve import resolve
from draftline.settings.schema import key
from lab.loopback_server import LoopbackServer

Request = tuple[list[dict[str, Any]], list[dict[str, Any]]]
"""Its messages and its tools."""

_WORDS = ("the", "file", "test", "value", "return", "class", "error", "line", "name", "list", "path", "read")
_PATH = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}


@with_options(["model", "draft", "threads", "ctx_size", "max_tokens"])
def agent(
    profile: str | None,
    flags: dict[str, object],
    peer: Annotated[list[str] | None, typer.Option(metavar="NAME=COMMAND", help="As for bench.")] = None,
    words: Annotated[int, typer.Option(min=3, help="Words in a tool's result.")] = 40,
) -> None:
    """Print each server's milliseconds for the whole conversation, and the tokens that it read and wrote.

    The servers take turns at each request, and their answers are not part of the next one.
    """
    options: dict[str, object] = {"max_tokens": 16, **for_engine(flags)}
    settings, reporter = resolve(profile, options), TerminalReporter()
    commands = peers.filled_in(peers.parse_commands(peer or ()), *pull(profile, reporter=reporter, **options))
    ours = [f"--{key(name)}={value}" for name, value in options.items()] + ["-P", str(profile)] * bool(
        profile
    )
    totals: defaultdict[str, Counter[str]] = defaultdict(Counter)
    with ExitStack() as running, reporter.progress("Measuring"):
        servers = {"draftline": running.enter_context(closing(LoopbackServer(*ours))).client} | {
            name: running.enter_context(peers.running(name, command, settings, lambda _: [])).client
            for name, command in commands.items()
        }
        for at, (messages, tools) in enumerate(requests(words)):
            body = {"messages": messages, "temperature": 0, "max_tokens": settings.max_tokens}
            body |= {"tools": [{"type": "function", "function": tool} for tool in tools]} if tools else {}
            for name in [*servers][:: -1 if at % 2 else 1]:
                began = time.perf_counter()
                times = (
                    servers[name].post("/v1/chat/completions", json=body).raise_for_status().json()["timings"]
                )
                totals[name]["ms"] += round(1e3 * (time.perf_counter() - began))
                totals[name].update(
                    read=times["prompt_n"], cached=times["cache_n"], written=times["predicted_n"]
                )
    print(json.dumps(totals))


def requests(words: int) -> Iterator[Request]:
    """A tool's result has this many `words`, and a system prompt twelve times as many."""
    draw = random.Random(1)

    def text(count: int) -> str:
        return " ".join(draw.choices(_WORDS, k=count))

    def conversation(system: str, turns: int) -> Iterator[Request]:
        messages: list[dict[str, Any]] = [{"role": "system", "content": system}]
        for turn in range(turns):
            if turn % 10 == 0:
                messages += [{"role": "assistant", "content": text(words // 3)}] * bool(turn)
                messages.append({"role": "user", "content": text(words // 2)})
            else:
                function = {"name": "read", "arguments": json.dumps({"path": text(1)})}
                call = {"id": f"call_{turn}", "type": "function", "function": function}
                thought = text(words // 3)
                messages.append({"role": "assistant", "reasoning_content": thought, "tool_calls": [call]})
                messages.append({"role": "tool", "tool_call_id": call["id"], "content": text(words)})
            yield [*messages], [{"name": "read", "description": "Reads a file.", "parameters": _PATH}]

    system, of_helper = text(12 * words), text(8 * words)
    for turn, request in enumerate(conversation(system, 30)):
        yield request
        if turn % 4 == 0:
            yield [{"role": "user", "content": f"Give this a title: {text(words)}"}], []
        if turn in (6, 16):
            yield from conversation(of_helper, 5)
