"""Converts between messages and the blocks of reasoning, text and calls that Messages and Responses use."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

from draftline.engine.reply import Reply
from draftline.server.limits import check_messages
from draftline.server.protocols.exchange import Exchange, Json, new_id
from draftline.structured.tool_calls.reading import CallPiece
from draftline.text.detokenizer import Span
from draftline.text.messages import Message

_Kind = Literal["thinking", "text", "call"]


@dataclass
class Block:
    number: int
    kind: _Kind
    call: CallPiece | None
    id: str = field(default_factory=new_id)
    parts: list[str] = field(default_factory=list)
    is_cut: bool = False

    @property
    def text(self) -> str:
        """Of a call, its arguments."""
        return "".join(self.parts)


class WithBlocks(Exchange):
    names_events = True

    @cached_property
    def blocks(self) -> list[Block]:
        return []

    def on_start(self, block: Block) -> Iterable[Json]:
        raise NotImplementedError

    def on_text(self, block: Block, text: str, at: int) -> Iterable[Json]:
        raise NotImplementedError

    def on_stop(self, block: Block) -> Iterable[Json]:
        raise NotImplementedError

    def on_piece(self, choice: int, piece: Span | CallPiece) -> Iterable[Json]:
        if block := self._begun_by(piece):
            yield from self.on_stop(self.blocks[-1]) if self.blocks else ()
            self.blocks.append(block)
            yield from self.on_start(block)
        if text := piece.text if isinstance(piece, Span) else piece.arguments:
            self.blocks[-1].parts.append(text)
            yield from self.on_text(self.blocks[-1], text, piece.at)

    def on_end(self, choice: int, reply: Reply) -> Iterable[Json]:
        if not self.blocks:  # Clients take it for granted that there is one.
            yield from self.on_piece(choice, Span("", 0))
        self.blocks[-1].is_cut = reply.finish_reason != "stop"
        yield from self.on_stop(self.blocks[-1])

    def gather(self, replies: Sequence[Reply]) -> None:
        """Makes the blocks of a reply that is not streamed."""
        for piece in self.outputs[0].parts:
            [*self.on_piece(0, piece)]
        [*self.on_end(0, replies[0])]

    def _begun_by(self, piece: Span | CallPiece) -> Block | None:
        if isinstance(piece, CallPiece):
            return Block(len(self.blocks), "call", piece) if piece.is_first else None
        kind: _Kind = "thinking" if piece.thinking else "text"
        return None if self.blocks and self.blocks[-1].kind == kind else Block(len(self.blocks), kind, None)


class Transcript:
    """Gathers a request's blocks into messages. Until the end, each text of a message is a list of parts."""

    def __init__(self, system: str) -> None:
        self._messages: list[Message] = []
        if system:
            self.start("system", system)

    def start(self, role: str, text: str, **more: str) -> None:
        self._messages.append({"role": role, "content": [text], **more})

    def add(self, role: str, part: object, key: str = "content") -> None:
        """Adds to the last message if it has this role, and otherwise to a new one."""
        if not self._messages or self._messages[-1]["role"] != role:
            self.start(role, "")
        self._messages[-1].setdefault(key, []).append(part)

    def add_call(self, call_id: str, name: str, arguments: object) -> None:
        self.add(
            "assistant", {"id": call_id, "function": {"name": name, "arguments": arguments}}, "tool_calls"
        )

    def finish(self, field: str) -> list[Message]:
        check_messages(self._messages, field)
        for message in self._messages:
            for key in message.keys() & {"content", "reasoning_content"}:
                message[key] = "\n".join(filter(None, message[key]))
        return self._messages
