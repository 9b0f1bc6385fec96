"""Puts a conversation's earlier tool calls and results into the form that its chat template takes."""

import hashlib
import json
import re
from collections.abc import Sequence
from itertools import groupby

from draftline.text.messages import Message
from draftline.text.tools.definitions import Tool
from draftline.text.tools.formats import TAUGHT, CallFormat

_LESSON = """You can call these tools. Each line describes one, with the JSON Schema of its arguments.
<tools>
{tools}
</tools>

To call a tool, write this, and then wait for the result:
<tool_call>
{{"name": "the tool's name", "arguments": {{"an argument's name": "its value"}}}}
</tool_call>"""


def as_trained(messages: Sequence[Message], form: CallFormat) -> list[Message]:
    """Prepares messages for a template that knows tools. A result gets its tool's name, which some print."""
    found: list[Message] = []
    names: dict[str, str] = {}
    for message in messages:
        if calls := message.get("tool_calls"):
            names |= {call["id"]: call["function"]["name"] for call in calls}
            message = message | {"tool_calls": [call | {"id": _id(call["id"], form)} for call in calls]}
        elif message["role"] == "tool":
            given = message.get("tool_call_id") or next(reversed(names), "")
            named = {"name": names[given]} if given in names else {}
            message = named | message | {"tool_call_id": _id(given, form)}
        found.append(message)
    return found if form.again else _one_at_a_time(found)


def _id(given: str, form: CallFormat) -> str:
    is_fine = not form.has_short_ids or (len(given) == 9 and given.isalnum())
    return given if is_fine else hashlib.sha256(given.encode()).hexdigest()[:9]


def _one_at_a_time(messages: list[Message]) -> list[Message]:
    """Makes each call a turn with its result after it, for a template that refuses or drops a second call."""
    found, rest = [], messages[::-1]
    while rest:
        message = rest.pop()
        if len(calls := message.get("tool_calls", ())) < 2:
            found.append(message)
            continue
        results = []
        while rest and rest[-1]["role"] == "tool":
            results.append(rest.pop())
        for call in calls:
            found.append(message | {"tool_calls": [call]})
            found += [one for one in results if one["tool_call_id"] == call["id"]]
            results = [one for one in results if one["tool_call_id"] != call["id"]]
            message = {"role": "assistant", "content": ""}
        found += results
    return found


def as_plain_text(messages: Sequence[Message], tools: Sequence[Tool]) -> list[Message]:
    """Writes calls and results as text, for a template with no tools or with a format that we lack.

    The system prompt then teaches the model a format.
    """
    lines = "\n".join(json.dumps(tool.for_template()["function"], ensure_ascii=False) for tool in tools)
    found: list[Message] = []
    for is_result, run in groupby(messages, key=lambda message: bool(message["role"] == "tool")):
        if is_result:
            results = (f"<tool_response>\n{one['content']}\n</tool_response>" for one in run)
            found.append({"role": "user", "content": "\n".join(results)})
        else:
            found += ({"role": one["role"], "content": with_calls(one, TAUGHT)} for one in run)
    if tools:
        found.insert(
            bool(found[0]["role"] == "system"), {"role": "system", "content": _LESSON.format(tools=lines)}
        )
    return found


def with_calls(message: Message, form: CallFormat) -> str:
    """Returns a message's text and then its calls, as the model would write them. The syntax must be JSON."""
    calls = "".join(
        (form.again if at else form.opens[0]).replace("{name}", call["function"]["name"])
        + json.dumps(call["function"]["arguments"], ensure_ascii=False)
        + form.closes
        for at, call in enumerate(message.get("tool_calls", ()))
    )
    return "\n".join(filter(None, [message["content"], calls and calls + form.ends]))


def with_gemmas_turns_opened(prompt: str) -> str:
    """After a message with text and a call, Gemma 4's template ends the model's turn and opens no other."""
    return re.sub(r"(?<=<turn\|>\n)(?!<\|turn>)", "<|turn>model\n", prompt)
