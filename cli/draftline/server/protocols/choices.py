"""The fields, chunks and usage that OpenAI's chat completions and completions have in common."""

from collections.abc import Iterable, Sequence
from typing import ClassVar

from draftline.engine.reply import Reply
from draftline.server.limits import MOST_ANSWERS
from draftline.server.protocols.exchange import (
    Exchange,
    Json,
    read_format,
    read_sampling,
    read_stops,
    timings,
)
from draftline.server.protocols.fields import Fields
from draftline.text.files import Text
from draftline.text.messages import text_of


class WithChoices(Exchange):
    chunk_object: ClassVar[str]

    def read_common(self, fields: Fields) -> None:
        read_sampling(fields)
        read_stops(fields, "stop")
        fields.option("n_predict", "max_tokens", "max_completion_tokens", setting="max_tokens")
        read_format(fields.inner("response_format"))
        if "json_schema" in fields:
            fields.set_json("json_schema", fields.get("json_schema", dict))
        if grammar := fields.get("grammar", str, ""):
            fields.options["grammar"] = Text(grammar)
        if "prediction" in fields:
            (prediction := fields.inner("prediction")).choice("type", ["content"], "content")
            fields.options["prediction"] = Text(text_of(prediction.any("content"), "prediction.content"))
        self.choices = fields.get("n", int, 1)
        if not 1 <= self.choices <= MOST_ANSWERS:
            raise fields.wrong("n", f"from 1 to {MOST_ANSWERS}", self.choices)
        self._has_usage_chunk = fields.inner("stream_options").get("include_usage", bool, False)

    def envelope(self, kind: str, choices: list[Json]) -> Json:
        return {
            "id": self.id,
            "object": kind,
            "created": self.created,
            "model": self.model,
            "choices": choices,
        }

    def chunk(self, choice: Json) -> Json:
        return self.envelope(self.chunk_object, [choice])

    def last_chunk(self, choice: Json, reply: Reply) -> Json:
        return self.chunk(choice | {"finish_reason": finish_reason(reply)}) | {"timings": timings([reply])}

    def closing(self, replies: Sequence[Reply]) -> Iterable[Json | str]:
        if self._has_usage_chunk:
            yield self.envelope(self.chunk_object, []) | self.totals(replies)
        yield "[DONE]"

    def totals(self, replies: Sequence[Reply]) -> Json:
        """Adds up the tokens of all choices. A prompt counts once, however many choices it has."""
        firsts = replies[:: self.choices]
        read, written = sum(one.prompt_tokens for one in firsts), sum(one.generated_tokens for one in replies)
        accepted = sum(one.accepted for one in replies)
        usage = {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(one.cached_tokens for one in firsts)},
            "completion_tokens_details": {
                "reasoning_tokens": sum(output.thinking_tokens for output in self.outputs),
                "accepted_prediction_tokens": accepted,
                "rejected_prediction_tokens": sum(one.drafted for one in replies) - accepted,
            },
        }
        repeatable = all(one.repeatable for one in replies)
        return {
            "usage": usage,
            "timings": timings(replies),
            "seed": replies[0].seed,
            "repeatable": repeatable,
        }


def finish_reason(reply: Reply) -> str:
    return "length" if reply.finish_reason != "stop" else "tool_calls" if reply.tool_calls else "stop"
