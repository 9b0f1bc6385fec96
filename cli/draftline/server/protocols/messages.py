"""Reads and answers requests to Anthropic's `/v1/messages`."""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress

from draftline.engine.reply import Reply
from draftline.server.problems import RefusedError, unsupported
from draftline.server.protocols.blocks import Block, Transcript, WithBlocks
from draftline.server.protocols.content import left_out, text_in
from draftline.server.protocols.exchange import (
    Json,
    read_effort,
    read_format,
    read_sampling,
    read_stops,
    timings,
)
from draftline.server.protocols.fields import Fields
from draftline.server.protocols.tools import offer
from draftline.text.messages import Prompt, text_of

_DELTAS = {
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_TOOL_CHOICES = {"auto": "auto", "any": "required", "none": "none", "tool": None}
_MEDIA = ("image", "document", "search_result", "container_upload")
_BILLING_LINE = "x-anthropic-billing-header:"
"""Claude Code starts its system prompt with one that changes every time, which would defeat the cache."""


class AnthropicMessage(WithBlocks):
    id_prefix = "msg_"

    def read(self, fields: Fields) -> Sequence[Prompt]:
        read_sampling(fields)
        read_stops(fields, "stop_sequences")
        fields.option("max_tokens")
        fields.ignore("cache_control", "context_management", "inference_geo", "speed", "diagnostics")
        output = fields.inner("output_config")
        read_format(output.inner("format") if "format" in output else fields.inner("output_format"))
        is_told = "think" in fields.options and "thinking" not in fields
        read_effort(output, "effort")
        output.finish()
        if not is_told:
            _read_thinking(fields.inner("thinking"))
        has_tools, tools = "tools" in fields, [*fields.get("tools", list, [])]

        system = text_of(fields.any("system", ""), "system")
        transcript = Transcript(system.partition("\n")[2] if system.startswith(_BILLING_LINE) else system)
        for at, message in enumerate(messages := [*fields.each("messages")], 1):
            role = message.choice("role", ("user", "assistant", "system"))
            if message.has_text("content"):
                transcript.add(role, message.any("content"))
            else:
                for block in message.each("content"):
                    _read_block(block, role, transcript, tools, is_last=at == len(messages))
        if has_tools or tools:
            offer(fields, tools)
        _read_tool_choice(fields)
        return [transcript.finish("messages")]

    def whole(self, replies: Sequence[Reply]) -> Json:
        self.gather(replies)
        content = [_content(block, block.text) for block in self.blocks]
        usage = _usage(replies[0])
        return self._message(content, usage) | self._ending(replies[0]) | {"timings": timings(replies)}

    def opening(self) -> Iterable[Json]:
        usage = {"input_tokens": self.outputs[0].job.prompt_length, "output_tokens": 0}
        yield {"type": "message_start", "message": self._message([], usage)}

    def on_start(self, block: Block) -> Iterable[Json]:
        yield {"type": "content_block_start", "index": block.number, "content_block": _content(block, "")}

    def on_text(self, block: Block, text: str, at: int) -> Iterable[Json]:
        kind, key = _DELTAS[block.kind]
        yield {"type": "content_block_delta", "index": block.number, "delta": {"type": kind, key: text}}

    def on_stop(self, block: Block) -> Iterable[Json]:
        yield {"type": "content_block_stop", "index": block.number}

    def closing(self, replies: Sequence[Reply]) -> Iterable[Json]:
        ending, usage = self._ending(replies[0]), _usage(replies[0])
        yield {"type": "message_delta", "delta": ending, "usage": usage, "timings": timings(replies)}
        yield {"type": "message_stop"}

    def ping(self) -> Json:
        return {"type": "ping"}

    def failure(self, refusal: RefusedError) -> Json:
        return refusal.for_anthropic()

    def _message(self, content: list[Json], usage: Json) -> Json:
        about = {"id": self.id, "type": "message", "role": "assistant", "model": self.model}
        return about | {"content": content, "stop_reason": None, "stop_sequence": None, "usage": usage}

    def _ending(self, reply: Reply) -> Json:
        stop = self.outputs[0].stop_string
        reason = {"length": "max_tokens", "context": "model_context_window_exceeded"}.get(
            reply.finish_reason, "tool_use" if reply.tool_calls else "stop_sequence" if stop else "end_turn"
        )
        return {"stop_reason": reason, "stop_sequence": stop}


def _content(block: Block, text: str) -> Json:
    if not block.call:
        return {"type": block.kind, block.kind: text} | (
            {"signature": ""} if block.kind == "thinking" else {}
        )
    arguments = {}
    with suppress(ValueError, RecursionError):  # They have not begun, or were cut short.
        arguments = json.loads(text)
    return {"type": "tool_use", "id": block.call.id, "name": block.call.name, "input": arguments}


def _usage(reply: Reply) -> Json:
    return {
        "input_tokens": reply.prompt_tokens - reply.cached_tokens,
        "cache_read_input_tokens": reply.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": reply.generated_tokens,
    }


def _read_thinking(fields: Fields) -> None:
    """In this protocol, a model thinks only if it is asked to."""
    is_wanted = fields.choice("type", ("enabled", "adaptive", "disabled"), "disabled") != "disabled"
    fields.options |= {"think": True} if is_wanted else {"think": False, "reasoning_effort": None}
    fields.option("budget_tokens", setting="reasoning_budget")


def _read_tool_choice(fields: Fields) -> None:
    if "tool_choice" in fields:
        choice = fields.inner("tool_choice")
        meaning = _TOOL_CHOICES[choice.choice("type", _TOOL_CHOICES)]
        fields.options["tool_choice"] = meaning or choice.get("name", str)
        fields.options["parallel_tool_calls"] = not choice.get("disable_parallel_tool_use", bool, False)


def _read_block(
    block: Fields, role: str, transcript: Transcript, tools: list[object], *, is_last: bool
) -> None:
    match block.get("type", str), role:
        case "text", _:
            transcript.add(role, block.get("text", str))
        case "thinking" | "redacted_thinking", "assistant":
            transcript.add(role, block.get("thinking", str, ""), "reasoning_content")
        case "tool_use", "assistant":
            transcript.add_call(block.get("id", str), block.get("name", str), block.get("input", dict, {}))
        case "tool_result", "user":
            result = text_in(block.any("content", ""), block.path("content"), block)
            mark = "Error: " if block.get("is_error", bool, False) else ""
            transcript.start("tool", mark + result, tool_call_id=block.get("tool_use_id", str))
        case "tool_addition", _:  # The model is shown every tool from the start, so only a new one matters.
            if new := block.inner("tool").get("definition", dict, {}):
                tools[:] = [
                    one for one in tools if not (isinstance(one, dict) and one.get("name") == new.get("name"))
                ]
                tools.append(new)
        case "compaction", _:
            transcript.add(role, block.get("content", str, ""))
        case kind, "user" if kind in _MEDIA and is_last:
            raise unsupported(f"{block.path('type')} {kind}", "send only text, tool calls and their results")
        case kind, _ if kind in _MEDIA:
            transcript.add(role, left_out(kind, block))
        case kind, _ if kind in ("tool_use", "tool_result"):
            raise unsupported(f"{block.path('type')} {kind}", f"move it out of the {role}'s message")
        case kind, _:
            block.pass_over(f"content: {kind}")
