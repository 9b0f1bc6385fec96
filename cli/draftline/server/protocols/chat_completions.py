"""Reads and answers requests to OpenAI's `/v1/chat/completions`."""

from collections.abc import Iterable, Sequence
from typing import Any

from draftline.engine.reply import Reply
from draftline.server.limits import check_messages
from draftline.server.problems import unsupported
from draftline.server.protocols.choices import WithChoices, finish_reason
from draftline.server.protocols.content import text_in
from draftline.server.protocols.exchange import Json, read_effort
from draftline.server.protocols.fields import Fields
from draftline.server.protocols.tools import read_openai_tools
from draftline.structured.tool_calls.reading import CallPiece
from draftline.text.detokenizer import Span
from draftline.text.messages import Prompt


class ChatCompletion(WithChoices):
    id_prefix, chunk_object = "chatcmpl-", "chat.completion.chunk"

    def read(self, fields: Fields) -> Sequence[Prompt]:
        self.read_common(fields)
        read_openai_tools(fields)
        read_effort(fields, "reasoning_effort")
        reasoning = fields.inner("reasoning")  # As OpenRouter's clients write it.
        read_effort(reasoning, "effort")
        reasoning.option("enabled", setting="think")
        reasoning.option("max_tokens", setting="reasoning_budget")
        reasoning.only("exclude", False)
        reasoning.finish()
        fields.option("reasoning_budget", "thinking_budget_tokens", setting="reasoning_budget")
        if fields.get("logprobs", bool, False) or fields.get("top_logprobs", int, 0):
            fields.set("logprobs", fields.any("top_logprobs", 0), "top_logprobs")
        fields.only("modalities", ["text"])
        if "functions" in fields or "function_call" in fields:
            raise unsupported("functions", "use tools and tool_choice")
        check_messages(messages := fields.get("messages", list), "messages")
        return [[_readable(one, at, len(messages), fields) for at, one in enumerate(messages)]]

    def whole(self, replies: Sequence[Reply]) -> Json:
        choices = []
        for at, reply in enumerate(replies):
            message: Json = {"role": "assistant", "content": reply.text or (None if reply.tool_calls else "")}
            extras = {"reasoning_content": reply.thinking, "tool_calls": reply.tool_calls}
            message |= {name: value for name, value in extras.items() if value}
            choices.append(self._choice(at) | {"message": message, "finish_reason": finish_reason(reply)})
        return self.envelope("chat.completion", choices) | self.totals(replies)

    def opening(self) -> Iterable[Json]:
        delta = {"role": "assistant", "content": ""}
        return (
            self.chunk({"index": at, "delta": delta, "finish_reason": None}) for at in range(self.choices)
        )

    def on_piece(self, choice: int, piece: Span | CallPiece) -> Iterable[Json]:
        delta: Json
        if isinstance(piece, Span):
            delta = {"reasoning_content" if piece.thinking else "content": piece.text}
        elif piece.is_first:
            function = {"name": piece.name, "arguments": ""}
            delta = {
                "tool_calls": [
                    {"index": piece.number, "id": piece.id, "type": "function", "function": function}
                ]
            }
        else:
            delta = {"tool_calls": [{"index": piece.number, "function": {"arguments": piece.arguments}}]}
        yield self.chunk(self._choice(choice, piece.at) | {"delta": delta})

    def on_end(self, choice: int, reply: Reply) -> Iterable[Json]:
        yield self.last_chunk(self._choice(choice) | {"delta": {}}, reply)

    def _choice(self, at: int, through: int | None = None) -> Json:
        found = self.new_logprobs(at, through)
        logprobs = None if found is None else {"content": found, "refusal": None}
        return {"index": at, "logprobs": logprobs, "finish_reason": None}


def _readable(message: Any, at: int, count: int, fields: Fields) -> Any:
    """Leaves out images and the like. The engine checks all else."""
    content = message.get("content") if isinstance(message, dict) else None
    if not isinstance(content, list) or all(isinstance(part, dict) and "text" in part for part in content):
        return message
    is_question = at == count - 1 and message.get("role") == "user"
    return message | {"content": text_in(content, f"messages[{at}].content", fields, is_question=is_question)}
