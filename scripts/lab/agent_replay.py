"""The requests of a made-up coding agent: thirty turns, with side requests and a sub-agent between them."""

import random
from collections.abc import Iterator
from typing import Any

Request = tuple[list[dict[str, Any]], list[dict[str, Any]]]
"""Its messages and its tools."""

_WORDS = ("the", "file", "test", "value", "return", "class", "error", "line", "name", "list", "path", "read")
_PATH = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}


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
                call = {"id": f"call_{turn}", "function": {"name": "read", "arguments": {"path": text(1)}}}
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
