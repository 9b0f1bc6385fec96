"""Checks a prompt or a conversation, and gives it one shape: OpenAI's, with plain text as content."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

from draftline.errors import InputError
from draftline.text.wrapping import INPUT

Message = dict[str, Any]
"""`role` and `content`. It may have `tool_calls`, whose arguments are parsed, `tool_call_id` or reasoning."""

Prompt = str | Sequence[Mapping[str, Any]]

_ROLES = {"system": "system", "developer": "system", "user": "user", "assistant": "assistant", "tool": "tool"}
_MOST_LEVELS = 200


def to_messages(prompt: Prompt, system: str | None = None, wrapping: str | None = None) -> list[Message]:
    """Returns a prompt as a list of messages.

    A system message in the prompt wins over `system`. The user's words go into `wrapping`, at `{input}`.
    """
    given = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not isinstance(given, Sequence):
        raise _malformed()
    messages = [_message(item, f"messages[{at}]") for at, item in enumerate(given)]
    if not any(
        item["content"].strip() or "tool_calls" in item for item in messages if item["role"] != "system"
    ):
        raise InputError("The prompt is empty: give one as an argument, with --file, or through a pipe.")
    if wrapping and INPUT not in wrapping:
        raise InputError(
            f"--prompt-template must be text with {INPUT} in it, as only batch has columns: add that."
        )
    for item in messages:
        if wrapping and item["role"] == "user":
            item["content"] = wrapping.replace(INPUT, item["content"])
    if system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": system})
    check_text(json.dumps(messages, ensure_ascii=False))
    return messages


def check_text(text: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise InputError("The prompt holds bytes that are not text: give it as UTF-8.") from None


def prefill_of(messages: Sequence[Message]) -> str | None:
    """The text of a last message that is the assistant's, and so is to be continued."""
    is_open = len(messages) > 1 and messages[-1]["role"] == "assistant" and "tool_calls" not in messages[-1]
    return messages[-1]["content"] if is_open else None


def text_of(content: object, where: str) -> str:
    """Returns the text of a content, which is a string or a list of parts. `where` names it in errors."""
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise _malformed(where)
    texts = []
    for at, part in enumerate(content):
        kind, text = (
            (part.get("type"), part.get("text", part.get("refusal")))
            if isinstance(part, Mapping)
            else ("", 0)
        )
        if isinstance(text, str):
            texts.append(text)
        elif kind and isinstance(kind, str) and not kind.endswith("text"):
            raise InputError(
                f"{where}[{at}] has the type {kind[:60]}, and draftline reads only text: leave that part out."
            )
        else:
            raise _malformed(f"{where}[{at}]")
    return "\n".join(texts)


def _malformed(where: str = "") -> InputError:
    return InputError(
        'A prompt must be text, or a list like [{"role": "user", "content": "Hi"}] with the roles '
        f"{', '.join(_ROLES)}{f': correct {where}' * bool(where)}."
    )


def _message(item: object, where: str) -> Message:
    if not isinstance(item, Mapping) or item.get("role") not in [*_ROLES]:
        raise _malformed(where)
    role, content = _ROLES[item["role"]], item.get("content")
    calls = item.get("tool_calls") if role == "assistant" else None
    if item.get("function_call"):
        raise InputError(f"{where}.function_call is the old form of a call: write it as tool_calls.")
    may_be_null = role in ("assistant", "tool") and (calls or "content" in item)
    message: Message = {
        "role": role,
        "content": "" if content is None and may_be_null else text_of(content, f"{where}.content"),
    }
    if calls:
        calls = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [_call(call, f"{where}.tool_calls[{at}]") for at, call in enumerate(calls)]
    kept = {"assistant": ("reasoning_content",), "tool": ("tool_call_id", "name")}.get(role, ())
    return message | {key: item[key] for key in kept if item.get(key) and isinstance(item[key], str)}


def _call(call: Any, where: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not (isinstance(function, Mapping) and isinstance(name := function.get("name"), str)):
        raise InputError(
            f'{where} names no function: write it as {{"function": {{"name": "f", "arguments": "{{}}"}}}}.'
        )
    arguments = function.get("arguments") or {}
    try:
        arguments = json.loads(json.dumps(arguments))
        for _ in range(2):  # Some clients encode them twice.
            arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except json.JSONDecodeError:  # A call that was cut short. Clients send it back, with their complaint.
        arguments = {"unfinished_arguments": arguments}
    except (TypeError, ValueError, RecursionError):
        raise InputError(f"{where} has arguments that are not JSON: correct them.") from None
    if not isinstance(arguments, dict):  # Templates take only an object.
        arguments = {} if arguments is None else {"arguments": arguments}
    if _is_too_deep(arguments):
        raise InputError(f"{where} has arguments that are nested too deeply: flatten them.")
    return {
        "id": str(call.get("id") or where),
        "type": "function",
        "function": {"name": name, "arguments": arguments},
    }


def _is_too_deep(value: object) -> bool:
    level = [value]
    for _ in range(_MOST_LEVELS):
        level = [
            item
            for one in level
            if isinstance(one, dict | list)
            for item in (one.values() if isinstance(one, dict) else one)
        ]
    return bool(level)
