"""Reads the content of a message, in which there may be parts that a text model cannot take."""

from draftline.server.protocols.fields import Fields
from draftline.text.messages import text_of


def left_out(kind: str, fields: Fields) -> str:
    """Returns what the model reads in place of an image or the like."""
    fields.pass_over(f"content: {kind}")
    return f"[A part of the type {kind[:60]} was left out here, as you can read only text.]"


def text_in(content: object, where: str, fields: Fields, *, is_question: bool = False) -> str:
    """An image is refused only in the user's latest message. Elsewhere it would fail every later turn."""

    def readable(part: object) -> object:
        match part:
            case {"text": str()} | {"refusal": str()}:
                return part
            case {"type": "tool_reference", "tool_name": str(name)}:
                return {"text": f"You can now call {name}."}
            case {"type": str(kind)} if not (is_question or kind.endswith("text")):
                return {"text": left_out(kind, fields)}
        return part

    return text_of([*map(readable, content)] if isinstance(content, list) else content, where)
