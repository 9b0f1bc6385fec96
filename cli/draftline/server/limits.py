"""The size of a request that the server accepts, so that reading one holds up no other client.

Python's threads take turns, and its JSON parser never gives up its own. So moving the work to a thread is
not enough: each limit is checked before the work that it bounds. docs/serve.md states them.
"""

import json
from collections.abc import Mapping, Sequence

from draftline.server.problems import RefusedError

MOST_BYTES = 16 * 2**20
MOST_VALUES = 500_000
MOST_ITEMS = 10_000
"""Of a list of messages or of content blocks, and of `logit_bias`."""
MOST_ANSWERS = 64
MOST_STOPS, LONGEST_STOP = 64, 1_000
_MOST_CALLS = 1_000
_MOST_TEXT, _TEXT_PER_TOKEN = 4_000_000, 16


def check_count(count: int, most: int, things: str, field: str) -> None:
    if count > most:
        raise RefusedError(
            400, f"{field} has {count:,} {things}, and the limit is {most:,}: send less.", field
        )


def check_messages(messages: Sequence[object], field: str) -> None:
    check_count(len(messages), MOST_ITEMS, "messages", field)
    for message in messages:
        if isinstance(message, dict) and isinstance(calls := message.get("tool_calls"), list):
            check_count(len(calls), _MOST_CALLS, "tool calls in one message", field)


def check_bytes(count: int) -> None:
    if count > MOST_BYTES:
        raise RefusedError(413, f"The body is larger than the limit of {MOST_BYTES >> 20} MiB: send less.")


def check_values(body: bytes) -> None:
    """Bounds the JSON values without parsing. Those inside strings count too, as a call's arguments do."""
    if sum(map(body.count, (b",", b"[", b"{"))) > MOST_VALUES:
        raise RefusedError(413, f"The body has over {MOST_VALUES:,} commas and opening brackets: send less.")


def check_text(prompts: Sequence[object], options: Mapping[str, object], choices: int, context: int) -> None:
    """Bounds what has to be rendered and tokenized, which is done anew for each answer."""
    of_prompts, of_options = (len(json.dumps(part, ensure_ascii=False)) for part in (prompts, options))
    size = choices * (of_prompts + len(prompts) * of_options)
    if size > (most := max(_MOST_TEXT, _TEXT_PER_TOKEN * context)):
        message = f"The request has {size:,} characters for all its answers, and the limit is {most:,}"
        raise RefusedError(400, f"{message}: send less.", code="context_length_exceeded")
