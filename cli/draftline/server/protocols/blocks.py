"""What the two protocols have in common whose reply is a list of blocks: reasoning, text and calls."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from draftline.engine.reply import Reply
from draftline.server.protocols.exchange import Exchange, Json
from draftline.server.protocols.fields import Fields
from draftline.structured.tool_calls.reading import CallPiece
from draftline.text.detokenizer import Span
from draftline.text.messages import Message


@dataclass
class Block:
    number: int
    kind: Literal["thinking", "text", "call"]
    id: str
    call: CallPiece | None
    parts: list[str] = field(default_factory=list)
    is_cut: bool = False

    @property
    def text(self) -> str:
        """Of a call, its arguments."""
        return "".join(self.parts)


class WithBlocks(Exchange):
    names_events = True

    def __init__(self, fields: Fields, model: str) -> None:
        super().__init__(fields, model)
        self.blocks: list[Block] = []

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
        """Make the blocks of a reply that is not streamed."""
        for piece in self.outputs[0].parts:
            [*self.on_piece(0, piece)]
        [*self.on_end(0, replies[0])]

    def _begun_by(self, piece: Span | CallPiece) -> Block | None:
        if isinstance(piece, CallPiece):
            return Block(len(self.blocks), "call", self.new_id(""), piece) if piece.is_first else None
        block = Block(len(self.blocks), "thinking" if piece.thinking else "text", "", None)
        if self.blocks and self.blocks[-1].kind == block.kind:
            return None
        block.id = self.new_id("")
        return block


def assistant_turn(messages: list[Message]) -> Message:
    """Returns the message for an assistant's blocks: the last if it is the assistant's, or a new one."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": ""})
    return messages[-1]


def add_text(message: Message, key: str, text: str) -> None:
    message[key] = "\n".join(filter(None, [message.get(key), text]))


def add_call(message: Message, call_id: str, name: str, arguments: object) -> None:
    message.setdefault("tool_calls", []).append(
        {"id": call_id, "function": {"name": name, "arguments": arguments}}
    )
