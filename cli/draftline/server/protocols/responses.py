"""Reads and answers requests to OpenAI's `/v1/responses`. Each has to bring its whole conversation."""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from itertools import count

from draftline.engine.reply import Reply
from draftline.server.problems import RefusedError, unsupported
from draftline.server.protocols.blocks import Block, Transcript, WithBlocks
from draftline.server.protocols.exchange import (
    Json,
    openai_logprobs,
    read_effort,
    read_format,
    read_sampling,
    timings,
)
from draftline.server.protocols.fields import Fields
from draftline.server.protocols.response_input import Named, ToolNames, read_input
from draftline.server.protocols.tools import read_openai_tools
from draftline.text.messages import Prompt

_PREFIXES = {"thinking": "rs_", "text": "msg_", "call": "fc_"}
_EVENTS = {"thinking": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}


class OpenAiResponse(WithBlocks):
    id_prefix, streams_overflow = "resp_", True

    def read(self, fields: Fields) -> Sequence[Prompt]:
        self._numbers = count()
        self._echoed = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True}
        self._echoed |= fields.copies(
            *self._echoed, "instructions", "temperature", "top_p", "max_output_tokens"
        )
        for name in ("previous_response_id", "conversation"):
            if name in fields:
                raise unsupported(name, "send the whole conversation as input")
        self._is_kept = fields.get("store", bool, True)
        read_sampling(fields)
        self._names = ToolNames()
        read_openai_tools(fields, self._names.flattened, self._names.shown)
        fields.option("max_output_tokens", setting="max_tokens")
        read_effort(fields.inner("reasoning"), "effort")
        text = fields.inner("text")
        read_format(text.inner("format"))
        text.finish()
        if "message.output_text.logprobs" in fields.get("include", list, []) or "top_logprobs" in fields:
            fields.set("logprobs", fields.any("top_logprobs", 0), "top_logprobs")
        fields.only("background", False)
        # A prompt is never cut, whatever `truncation` says: one that is too long gets an error.
        fields.ignore("truncation", "stream_options", "client_metadata", "max_tool_calls")

        transcript = Transcript(fields.get("instructions", str, ""))
        if fields.has_text("input"):
            transcript.start("user", fields.any("input"))
        else:
            read_input(fields, transcript, self._names, partial(self.items.find, self.owner))
        return [transcript.finish("input")]

    def whole(self, replies: Sequence[Reply]) -> Json:
        self.gather(replies)
        return self._finished(replies[0])

    def opening(self) -> Iterable[Json]:
        yield self._event("created", response=self._response("in_progress"))
        yield self.ping()

    def on_start(self, block: Block) -> Iterable[Json]:
        yield self._event(
            "output_item.added", output_index=block.number, item=self._item(block, is_done=False)
        )
        if not block.call:
            yield self._event("content_part.added", **_place(block), part=self._part(block, is_done=False))

    def on_text(self, block: Block, text: str, at: int) -> Iterable[Json]:
        logprobs = self.new_logprobs(0, at) or []
        more = {"logprobs": logprobs} if block.kind == "text" else {}
        if not self._is_custom(block):  # Its input is known only once the JSON around it is whole.
            yield self._event(f"{_EVENTS[block.kind]}.delta", **_place(block), delta=text, **more)

    def on_stop(self, block: Block) -> Iterable[Json]:
        done, item = f"{_EVENTS[block.kind]}.done", self._item(block, is_done=True)
        if self._is_kept:
            self.items.keep(self.owner, item)
        if self._is_custom(block):
            yield self._event("custom_tool_call_input.delta", **_place(block), delta=item["input"])
            yield self._event("custom_tool_call_input.done", **_place(block), input=item["input"])
        elif block.call:
            yield self._event(done, **_place(block), name=item["name"], arguments=block.text)
        else:
            part = self._part(block, is_done=True)
            yield self._event(done, **_place(block), text=block.text, logprobs=part.get("logprobs", []))
            yield self._event("content_part.done", **_place(block), part=part)
        yield self._event("output_item.done", output_index=block.number, item=item)

    def closing(self, replies: Sequence[Reply]) -> Iterable[Json]:
        response = self._finished(replies[0])
        yield self._event(response["status"], response=response)

    def ping(self) -> Json:
        """Returns a real event, since Codex does not count a comment as a sign of life."""
        return self._event("in_progress", response=self._response("in_progress"))

    def failure(self, refusal: RefusedError) -> Json:
        usual = "server_error" if refusal.status >= 500 else "invalid_prompt"
        code = refusal.code if refusal.code == "context_length_exceeded" else usual
        error = {"code": code, "message": refusal.for_openai()["error"]["message"]}
        return self._event("failed", response=self._response("failed") | {"error": error})

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _response(self, status: str) -> Json:
        about = {"id": self.id, "object": "response", "created_at": self.created, "model": self.model}
        return about | self._echoed | {"status": status, "output": [], "error": None, "store": False}

    def _finished(self, reply: Reply) -> Json:
        is_cut = reply.finish_reason != "stop"
        usage = {
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {"cached_tokens": reply.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": reply.generated_tokens,
            "output_tokens_details": {"reasoning_tokens": self.outputs[0].thinking_tokens},
            "total_tokens": reply.prompt_tokens + reply.generated_tokens,
        }
        return self._response("incomplete" if is_cut else "completed") | {
            "output": [self._item(block, is_done=True) for block in self.blocks],
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "usage": usage,
            "timings": timings([reply]),
        }

    def _item(self, block: Block, *, is_done: bool) -> Json:
        status = "in_progress" if not is_done else "incomplete" if block.is_cut else "completed"
        item: Json = {"id": _place(block)["item_id"], "status": status}
        if block.call:
            return item | {"call_id": block.call.id} | self._call(block.call.name, block.text)
        item["content"] = [self._part(block, is_done=True)] if is_done else []
        return item | (
            {"type": "message", "role": "assistant"}
            if block.kind == "text"
            else {"type": "reasoning", "summary": []}
        )

    def _call(self, shown: str, arguments: str) -> Json:
        name, namespace, is_custom = self._names.get(shown, Named(shown))
        call = {"name": name} | ({"namespace": namespace} if namespace else {})
        if not is_custom:
            return call | {"type": "function_call", "arguments": arguments}
        with suppress(ValueError):  # They have not begun, or were cut short.
            call["input"] = json.loads(arguments)["input"]
        return {"type": "custom_tool_call", "input": ""} | call

    def _is_custom(self, block: Block) -> bool:
        return bool(block.call and self._names.get(block.call.name, Named("")).is_custom)

    def _part(self, block: Block, *, is_done: bool) -> Json:
        part: Json = {"type": _EVENTS[block.kind], "text": block.text}
        if block.kind == "text":
            part |= {"annotations": [], "logprobs": openai_logprobs(self.outputs[0]) if is_done else []}
        return part


def _place(block: Block) -> Json:
    place = {"item_id": _PREFIXES[block.kind] + block.id, "output_index": block.number}
    return place if block.call else place | {"content_index": 0}
