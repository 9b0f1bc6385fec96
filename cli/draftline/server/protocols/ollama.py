"""Reads and answers requests to Ollama's `/api/chat` and `/api/generate`. A stream is lines of JSON."""

import json
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress

from draftline.engine.reply import Reply
from draftline.engine.request import Completion
from draftline.server.limits import check_messages
from draftline.server.problems import RefusedError, unsupported
from draftline.server.protocols.content import left_out
from draftline.server.protocols.exchange import (
    WITHOUT_TEMPLATE,
    Exchange,
    Json,
    read_effort,
    read_sampling,
    read_stops,
)
from draftline.server.protocols.fields import Fields
from draftline.server.protocols.tools import read_openai_tools
from draftline.structured.tool_calls.reading import CallPiece
from draftline.text.detokenizer import Span
from draftline.text.messages import Message, Prompt


class _Ollama(Exchange):
    """A request with no prompt only loads the model."""

    id_prefix, stream_type, streams_by_default = "", "application/x-ndjson", True

    def read_common(self, fields: Fields) -> None:
        self._began = time.monotonic_ns()
        read_sampling(options := fields.inner("options"))
        read_stops(options, "stop")
        if "num_predict" in options:  # -2 asks to fill the context, and -1 to go on for ever.
            fields.set(
                "max_tokens", -1 if (count := options.any("num_predict")) == -2 else count, "num_predict"
            )
        options.finish()
        if fields.has_text("think"):
            read_effort(fields, "think")
        fields.option("think")
        if not fields.has_text("format"):
            if "format" in fields:
                fields.set_json("json_schema", fields.get("format", dict))
        elif fields.choice("format", ("json", "")):
            fields.set_json("json_schema", {"type": "object"})
        if fields.get("logprobs", bool, False):
            fields.set("logprobs", fields.any("top_logprobs", 0), "top_logprobs")
        fields.ignore("keep_alive")

    def said(self, text: str = "", thinking: str = "", calls: Sequence[Json] = ()) -> Json:
        raise NotImplementedError

    def whole(self, replies: Sequence[Reply]) -> Json:
        if not replies:
            return self._line(self.said(), done=True, done_reason="load")
        return self._last(replies[0], self.said(replies[0].text, replies[0].thinking, _calls(replies[0])))

    def on_piece(self, choice: int, piece: Span | CallPiece) -> Iterable[Json]:
        if isinstance(piece, Span):  # A call is sent whole, at the end.
            said = self.said(thinking=piece.text) if piece.thinking else self.said(piece.text)
            yield self._line(said, **self._logprobs(piece.at))

    def on_end(self, choice: int, reply: Reply) -> Iterable[Json]:
        if calls := _calls(reply):
            yield self._line(self.said(calls=calls))

    def closing(self, replies: Sequence[Reply]) -> Iterable[Json]:
        yield self._last(replies[0], self.said()) if replies else self.whole(replies)

    def ping(self) -> Json:
        return self._line(self.said())

    def failure(self, refusal: RefusedError) -> Json:
        return refusal.for_ollama()

    def encoded(self, event: Json | str | None) -> str:
        return f"{json.dumps(event)}\n"

    def _line(self, said: Json, **more: object) -> Json:
        now = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        return {"model": self.model, "created_at": now, **said, "done": False, **more}

    def _last(self, reply: Reply, said: Json) -> Json:
        return self._line(
            said,
            done=True,
            done_reason="stop" if reply.finish_reason == "stop" else "length",
            total_duration=time.monotonic_ns() - self._began,
            prompt_eval_count=reply.prompt_tokens,
            prompt_eval_duration=round(reply.prompt_seconds * 1e9),
            eval_count=reply.generated_tokens,
            eval_duration=round(reply.decode_seconds * 1e9),
            **self._logprobs(),
        )

    def _logprobs(self, through: int | None = None) -> Json:
        return {"logprobs": found} if (found := self.new_logprobs(0, through)) else {}


class OllamaChat(_Ollama):
    def read(self, fields: Fields) -> Sequence[Prompt]:
        self.read_common(fields)
        read_openai_tools(fields)
        given = [*fields.each("messages")] if "messages" in fields else []
        messages = [_message(one, is_last=one is given[-1]) for one in given]
        check_messages(messages, "messages")
        return [_with_ids(messages)] if messages else []

    def said(self, text: str = "", thinking: str = "", calls: Sequence[Json] = ()) -> Json:
        extras = {name: one for name, one in (("thinking", thinking), ("tool_calls", calls)) if one}
        return {"message": {"role": "assistant", "content": text, **extras}}


class OllamaGenerate(_Ollama):
    def read(self, fields: Fields) -> Sequence[Prompt | Completion]:
        self.read_common(fields)
        prompt, suffix = fields.get("prompt", str, ""), fields.get("suffix", str, "")
        if fields.get("raw", bool, False) or suffix:
            fields.options |= WITHOUT_TEMPLATE
            return [Completion(prompt, suffix or None)] if prompt or suffix else []
        if system := fields.get("system", str, ""):
            fields.options["system"] = system
        return [prompt] if prompt else []

    def said(self, text: str = "", thinking: str = "", calls: Sequence[Json] = ()) -> Json:
        return {"response": text} | ({"thinking": thinking} if thinking else {})


def _message(fields: Fields, *, is_last: bool) -> Message:
    role, text = fields.get("role", str), fields.get("content", str, "")
    if fields.get("images", list, []):
        if is_last and role == "user":
            raise unsupported(fields.path("images"), "send only text")
        text += f"\n{left_out('image', fields)}"
    more = {"reasoning_content": fields.any("thinking"), "name": fields.any("tool_name")}
    return {"role": role, "content": text, **more, **fields.copies("tool_calls", "tool_call_id")}


def _with_ids(messages: list[Message]) -> list[Message]:
    """Ollama's results may name no call. They then answer the calls before them, in order."""
    due: list[str] = []
    for at, message in enumerate(messages):
        if isinstance(calls := message.get("tool_calls"), list) and all(
            isinstance(one, dict) for one in calls
        ):
            message["tool_calls"] = [
                one | {"id": one.get("id") or f"call_{at}_{n}"} for n, one in enumerate(calls)
            ]
            due = [one["id"] for one in message["tool_calls"]]
        elif message["role"] == "tool" and due:
            message.setdefault("tool_call_id", due.pop(0))
    return messages


def _calls(reply: Reply) -> list[Json]:
    """Arguments are an object here, so a call that a limit cut short is left out."""
    found = []
    for at, call in enumerate(reply.tool_calls):
        with suppress(ValueError):
            function = {
                "index": at,
                **call["function"],
                "arguments": json.loads(call["function"]["arguments"]),
            }
            found.append({"id": call["id"], "function": function})
    return found
