"""Reads other tools' batch rows. Each format is a function in `SHAPES`, under the key that shows it."""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from draftline.engine.request import ScoredCompletion
from draftline.errors import InputError
from draftline.server.problems import unsupported
from draftline.server.protocols.chat_completions import ChatCompletion
from draftline.server.protocols.completions import TextCompletion
from draftline.server.protocols.exchange import Exchange
from draftline.server.protocols.fields import Fields
from draftline.server.protocols.messages import AnthropicMessage
from draftline.server.protocols.responses import OpenAiResponse
from draftline.server.protocols.tools import read_openai_tools

Values = Mapping[str, Any]
"""A row's values, by their keys in lower case."""

OF_TOOLS = ("tools", "tool_choice", "parallel_tool_calls")

_PROTOCOLS: dict[str, type[Exchange]] = {
    "chat/completions": ChatCompletion,
    "completions": TextCompletion,
    "responses": OpenAiResponse,
}
_SPEAKERS = {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "bing": "assistant",
    "bard": "assistant",
}


class Asked(NamedTuple):
    prompt: Any
    """Text, messages or a completion, which the engine checks."""
    options: Mapping[str, object] = {}
    """The row's own settings for the engine. None of them names a file."""
    later_turns: tuple[str, ...] = ()
    """What the user says after each answer."""
    guess: str = ""
    """The format that the row was taken to have, for a note."""


def tool_options(values: Values) -> dict[str, object]:
    if not (given := {name: values[name] for name in OF_TOOLS if name in values}):
        return {}
    if isinstance(cell := given.get("tools"), str):  # In a spreadsheet.
        if not cell.lstrip().startswith(("[", "{")):  # Then it is a column of somebody's own.
            return {}
        with suppress(ValueError, RecursionError):
            given["tools"] = json.loads(cell)
    choice = given.pop("tool_choice") if isinstance(given.get("tool_choice"), str) else None
    read_openai_tools(fields := Fields(given))
    _refuse_the_unused(fields)
    return fields.options | ({"tool_choice": choice} if choice else {})


def _request(protocol: type[Exchange], body: object, name: str, guess: str) -> Asked:
    """Reads a request's body as the server would."""
    exchange = protocol(fields := Fields(body, name), "")
    _refuse_the_unused(fields)
    if len(exchange.prompts) * exchange.choices > 1:
        raise InputError(f"{name} asks for several answers, and a row has one: give each its own row.")
    if isinstance(exchange.prompts[0], ScoredCompletion):
        raise unsupported(f"{name}.echo with logprobs", "leave out echo")
    return Asked(exchange.prompts[0], exchange.options, guess=guess)


def _refuse_the_unused(fields: Fields) -> None:
    """A server has to get on with any client. Whoever writes a batch can correct it."""
    if fields.passed_over:
        raise unsupported(fields.passed_over[0])


def _openai(values: Values) -> Asked:
    route = str(values.get("url", "chat/completions")).strip("/").removeprefix("v1/")
    if route not in _PROTOCOLS:
        raise InputError(f"url must be one of {', '.join(f'/v1/{one}' for one in _PROTOCOLS)}.")
    guess = "an OpenAI or vLLM batch. Each has its own settings, and its model is passed over"
    return _request(_PROTOCOLS[route], values["body"], "body", guess)


def _anthropic(values: Values) -> Asked:
    guess = "an Anthropic batch. Each has its own settings, and its model is passed over"
    return _request(AnthropicMessage, values["params"], "params", guess)


def _alpaca(values: Values) -> Asked:
    parts = [values["instruction"], values.get("input", values.get("context", ""))]
    history = values.get("history", [])
    are_pairs = isinstance(history, list) and all(isinstance(one, list) and len(one) == 2 for one in history)
    if not (are_pairs and all(isinstance(part, str) for part in parts)):
        raise InputError("instruction and input must be text, and history a list of pairs: correct them.")
    text = "\n\n".join(part for part in parts if part.strip())
    earlier = [
        {"role": role, "content": said}
        for pair in history
        for role, said in zip(("user", "assistant"), pair, strict=True)
    ]
    prompt = [*earlier, {"role": "user", "content": text}] if earlier else text
    return Asked(
        prompt,
        guess="Alpaca. The prompt is the instruction and then the input, and any output is passed over",
    )


def _share_gpt(values: Values) -> Asked:
    turns = values["conversations"]
    if not (isinstance(turns, list) and all(isinstance(turn, dict) for turn in turns)):
        raise InputError('conversations must be a list like [{"from": "human", "value": "Hi"}]: correct it.')
    speakers = (str(turn.get("from", turn.get("role"))).lower() for turn in turns)
    messages = [
        {"role": _SPEAKERS.get(speaker, speaker), "content": turn.get("value", turn.get("content"))}
        for speaker, turn in zip(speakers, turns, strict=True)
    ]
    while messages and messages[-1]["role"] == "assistant":
        messages.pop()
    return Asked(messages, guess="ShareGPT. The last thing that the user says is answered anew")


def _mt_bench(values: Values) -> Asked:
    turns = values["turns"]
    if not (isinstance(turns, list) and turns and all(isinstance(turn, str) for turn in turns)):
        raise InputError("turns must be a list of texts: correct it.")
    return Asked(
        turns[0], later_turns=tuple(turns[1:]), guess="MT-Bench. Every turn is answered, one after the other"
    )


SHAPES: dict[str, Callable[[Values], Asked]] = {
    "body": _openai,
    "params": _anthropic,
    "instruction": _alpaca,
    "conversations": _share_gpt,
    "turns": _mt_bench,
}


def shape_of(values: Values) -> Callable[[Values], Asked] | None:
    """Returns the reader for a row. A `body` that is text is an ordinary column, and not a request."""
    known = (key for key in SHAPES if key in values)
    return next(
        (SHAPES[key] for key in known if key not in ("body", "params") or isinstance(values[key], dict)), None
    )
