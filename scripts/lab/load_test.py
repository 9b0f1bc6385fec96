"""`scripts/bench load-test`: many requests at once, with bad bodies, full contexts and clients that leave."""

import json
import random
import socket
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from typing import Annotated, Any

import typer

from draftline.commands.options import with_options
from draftline.engine.engine import Engine
from lab.loopback_server import LoopbackServer

CONTEXT = 256
_CLIENTS, _PROMPTS, _STAGES = 8, 24, 4
_ROUTES = ("chat/completions", "messages", "responses")
_JUNK: list[object] = [
    None,
    True,
    -1,
    2**70,
    1.5,
    "",
    "x",
    "\ud800",
    [],
    [[]],
    [{}],
    [None],
    {},
    {"type": "x"},
    {"type": []},
    [{"type": {}}],
]
_FIELDS = [
    *(
        "messages",
        "input",
        "prompt",
        "suffix",
        "system",
        "instructions",
        "max_tokens",
        "temperature",
        "seed",
        "n",
    ),
    *(
        "stop",
        "stop_sequences",
        "stream",
        "stream_options",
        "tools",
        "tool_choice",
        "response_format",
        "text",
    ),
    *(
        "thinking",
        "reasoning",
        "logprobs",
        "top_logprobs",
        "logit_bias",
        "prediction",
        "grammar",
        "json_schema",
    ),
]

_Case = tuple[str, dict[str, Any], str]
"""A prompt, its options and the right answer."""


@with_options(["model", "draft"], profiles=False)
def load_test(
    _profile: None,
    flags: dict[str, object],
    count: Annotated[int, typer.Option(min=_STAGES, help="Requests in all.")] = 2000,
) -> None:
    """Print how the requests ended, and the server's memory after each quarter of them. Use a tiny model."""
    print(json.dumps(apply_load(flags, count)))


def apply_load(models: dict[str, object], count: int) -> dict[str, Any]:
    cases = []
    with Engine(None, reporter=None, **models, ctx_size=CONTEXT, strategy="off") as engine:
        for at in range(_PROMPTS):
            # The last few fill the context.
            copies, limit = (1 + at % 5, 8 + at) if at < _PROMPTS - 3 else (15, 999)
            prompt = f"Question {at}. " * copies
            options = {"seed": at, "max_tokens": limit}
            cases.append((prompt, options, engine.generate(prompt, **options).text))
    outcomes: Counter[str] = Counter()
    megabytes = []
    words = [f"--{name}={value}" for name, value in models.items()]
    with (
        closing(LoopbackServer(*words, "-c", CONTEXT, "-np", 4)) as server,
        ThreadPoolExecutor(_CLIENTS) as clients,
    ):
        for stage in range(_STAGES):
            seeds = range(stage * count // _STAGES, (stage + 1) * count // _STAGES)
            outcomes.update(clients.map(partial(_request, server, cases), seeds))
            megabytes.append(round(server.resident_bytes / 1e6, 1))
        deadline = time.monotonic() + 30
        while (
            left := server.metrics["answers_running"] + server.metrics["answers_waiting"]
        ) and time.monotonic() < deadline:
            time.sleep(0.05)
        return {
            "outcomes": dict(outcomes),
            "megabytes": megabytes,
            "unfinished": left,
            "bugs": server.log.count("has a bug"),
        }


def _request(server: LoopbackServer, cases: list[_Case], seed: int) -> str:
    chance = random.Random(seed)
    (prompt, options, right), route, fate = chance.choice(cases), chance.choice(_ROUTES), chance.random()
    body = {"messages": [{"role": "user", "content": prompt}], **options}
    if route == "responses":
        body = {"input": prompt, "seed": options["seed"], "max_output_tokens": options["max_tokens"]}
    body["stream"] = chance.random() < 0.5
    if fate < 0.2:
        return _leave(server.port, route, json.dumps(body).encode(), chance)
    if fate < 0.5:
        route = chance.choice([route, route, "completions"])
        body = {"prompt": prompt, "max_tokens": 4} if route == "completions" else body
        text = json.dumps(body | {chance.choice(_FIELDS): chance.choice(_JUNK)})
        if fate < 0.23:
            text = text[: chance.randrange(len(text))]
        elif fate < 0.26:
            text = text.replace(prompt, prompt * 99)
        return f"odd body: {server.client.post(f'/v1/{route}', content=text).status_code}"
    response = server.client.post(f"/v1/{route}", json=body)
    return (
        "right"
        if response.is_success and text_in(response.text) == right
        else f"wrong: {response.status_code}"
    )


def text_in(body: str) -> str:
    """Returns the answer's text from a response in any of the three chat protocols, streamed or not."""
    if body.startswith("{"):
        whole = json.loads(body)
        if "choices" in whole:
            return str(whole["choices"][0]["message"]["content"])
        return str((whole["output"][0] if "output" in whole else whole)["content"][0]["text"])
    events = (json.loads(line[6:]) for line in body.split("\n") if line.startswith("data: {"))
    deltas = ((event.get("choices") or [event])[0].get("delta", "") for event in events)
    return "".join(one if isinstance(one, str) else one.get("content", one.get("text", "")) for one in deltas)


def raw_request(route: str, body: bytes) -> bytes:
    return (
        f"POST /v1/{route} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}\r\n\r\n".encode() + body
    )


def _leave(port: int, route: str, body: bytes, chance: random.Random) -> str:
    request = raw_request(route, body)
    with socket.create_connection(("127.0.0.1", port)) as connection:
        connection.sendall(
            request[: chance.choice([len(request), len(request), chance.randrange(len(request))])]
        )
        time.sleep(chance.random() / 30)
    return "left"
