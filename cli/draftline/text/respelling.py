"""Rewrites what a prompt quotes in the spellings in which an answer would copy it.

An agent shows a file as `  12→print("a")`, and the model's edit has it as `print(\\"a\\")\\n` inside JSON.
The two share hardly a run of tokens, so a search for repeated text keeps losing its place.
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress

from draftline.text.messages import Message

_MOST_CHARACTERS = 60_000
_LINE_NUMBER = re.compile(r"^ *L?\d{1,6}(?:\t|→|[:|] ?| [|│] ?)", re.MULTILINE)
_FEWEST_LINES = 3


def respelt(messages: Sequence[Message], *, in_json: bool) -> str:
    """Returns the spellings that the prompt itself lacks, latest message first. Mostly there are none.

    `in_json` says that the answer may quote inside a JSON string.
    """
    found, room = [], _MOST_CHARACTERS
    for message in reversed(messages):
        if message["role"] == "system" or room <= 0:
            continue
        for text in _texts_in(shown := message["content"][:room]):
            if text.count("\n") + 1 < _FEWEST_LINES:
                continue
            bare, numbered = _LINE_NUMBER.subn("", text)
            plain = bare if numbered >= _FEWEST_LINES else text
            spellings = [json.dumps(plain, ensure_ascii=False)[1:-1]] * in_json + [plain]
            found += [one for one in spellings if one not in shown]
        room -= len(shown)
    return "\n".join(found).encode(errors="ignore").decode()  # JSON can hold half of a surrogate pair.


def _texts_in(content: str) -> Iterator[str]:
    """A tool may wrap its output in JSON."""
    if content.startswith(("{", "[", '"')):
        with suppress(ValueError, RecursionError):
            json.loads(content)
            yield from map(json.loads, re.findall(r'"(?:[^"\\]|\\.)*+"', content))
            return
    yield content
