"""Rearranges a conversation for a chat template that drops or refuses it as it is.

Each way changes as little as it can of the start of the conversation, so that the prompt cache still serves.
"""

from collections.abc import Iterator, Sequence
from itertools import takewhile

from draftline.text.messages import Message

_BRIDGE: Message = {"role": "assistant", "content": "OK."}


def arrangements(messages: Sequence[Message]) -> Iterator[list[Message]]:
    """Yields the different ways, in the order to try them."""
    tried = []
    for with_systems in _of_systems(messages):
        for way in (with_systems, _alternating(with_systems)):
            if way not in tried:
                tried.append(way)
                yield way


def _of_systems(messages: Sequence[Message]) -> Iterator[list[Message]]:
    """Many templates take only one system message, at the start, and some take none."""
    leading = [*takewhile(lambda message: message["role"] == "system", messages)]
    first = [{"role": "system", "content": "\n\n".join(one["content"] for one in leading)}] if leading else []
    yield [*first, *(rest := messages[len(leading) :])]
    yield [*first, *_without_systems(rest)]
    yield _without_systems([*first, *rest])


def _without_systems(messages: Sequence[Message]) -> list[Message]:
    """A system message joins the user's message or the tool's result beside it, or else becomes a user's."""
    found: list[Message] = []
    is_open = False
    for message in messages:
        role = message["role"]
        if (role == "system" and found and found[-1]["role"] != "assistant") or (role == "user" and is_open):
            found[-1], is_open = _joined(found[-1], message), is_open and role == "system"
        else:
            is_open = role == "system"
            found.append(message | {"role": "user"} if is_open else message)
    return found


def _alternating(messages: Sequence[Message]) -> list[Message]:
    """Mistral's templates want one answer between any two messages of the user. A call is not an answer."""
    found: list[Message] = []
    for message in messages:
        roles = found[-1]["role"] if found else "", message["role"]
        if roles in (("user", "user"), ("assistant", "assistant")) and "tool_calls" not in found[-1]:
            found[-1] = message | _joined(found[-1], message)
        else:
            found += [_BRIDGE, message] if roles == ("tool", "user") else [message]
    return found


def _joined(first: Message, second: Message) -> Message:
    return first | {"content": "\n\n".join(filter(None, [first["content"], second["content"]]))}
