"""The base class of the HTTP APIs, and the readers of the fields that several of them have."""

import json
import secrets
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

from draftline.engine.output import Output
from draftline.engine.reply import Reply
from draftline.engine.request import Completion
from draftline.server.limits import LONGEST_STOP, MOST_ITEMS, MOST_STOPS, check_count
from draftline.server.problems import RefusedError
from draftline.server.protocols.fields import Fields
from draftline.server.protocols.items import RecentItems
from draftline.settings.schema import MAX_SEED
from draftline.structured.tool_calls.reading import CallPiece
from draftline.text.detokenizer import Span
from draftline.text.messages import Prompt

Json = dict[str, Any]

WITHOUT_TEMPLATE = {"raw": True, "tool_choice": "auto"} | dict.fromkeys(
    ["system", "think", "reasoning_effort", "reasoning_budget", "tools", "chat_template"]
)
"""The options of a prompt that is continued as it is. They undo the server's defaults for chats."""

_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
_NEAREST_EFFORT = {"none": None, "minimal": "low", "xhigh": "high", "max": "high"}


class Caller(NamedTuple):
    owner: str = ""
    """Stands for the API key. Only requests with the same owner share cached prompts, drafts and items."""
    items: RecentItems = RecentItems()


_NOBODY = Caller()


class Exchange:
    """One HTTP request, translated to the engine's prompts and options, and its answer translated back.

    A stream is `opening`, then `on_piece` for each piece and `on_end` for each choice, and then `closing`.
    """

    id_prefix: ClassVar[str]
    names_events: ClassVar[bool] = False
    """Whether a server-sent event has a line with its type."""
    stream_type: ClassVar[str] = "text/event-stream; charset=utf-8"
    streams_by_default: ClassVar[bool] = False
    streams_overflow: ClassVar[bool] = False
    """Whether a stream's prompt that is too long gets `failure` as an event, and not an error's status."""

    def __init__(self, fields: Fields, model: str, caller: Caller = _NOBODY) -> None:
        self.id, self.created, self.model = self.id_prefix + new_id(), int(time.time()), model
        self.is_streamed = fields.get("stream", bool, self.streams_by_default)
        self.may_be_kept = fields.get("cache_prompt", bool, True)
        self.owner, self.items = caller
        self.fields, self.options = fields, fields.options
        self.choices = 1
        """The number of answers to each prompt."""
        self.outputs: Sequence[Output] = ()
        """One for each answer. They are filled in before anything is written."""
        self._scored: Counter[int] = Counter()
        fields.ignore("model", "metadata", "user", "service_tier")
        self.prompts = self.read(fields)
        fields.finish()

    def read(self, fields: Fields) -> Sequence[Prompt | Completion]:
        raise NotImplementedError

    def whole(self, replies: Sequence[Reply]) -> Json:
        raise NotImplementedError

    def opening(self) -> Iterable[Json]:
        return ()

    def on_piece(self, choice: int, piece: Span | CallPiece) -> Iterable[Json]:
        raise NotImplementedError

    def on_end(self, choice: int, reply: Reply) -> Iterable[Json]:
        raise NotImplementedError

    def closing(self, replies: Sequence[Reply]) -> Iterable[Json | str]:
        return ()

    def ping(self) -> Json | None:
        """Returns the event that keeps a stream alive, or None for a comment, which clients skip."""
        return None

    def failure(self, refusal: RefusedError) -> Json:
        """The last event of a stream that cannot go on."""
        return refusal.for_openai()

    def encoded(self, event: Json | str | None) -> str:
        if event is None:
            return ": ping\n\n"
        name = f"event: {event['type']}\n" if self.names_events and isinstance(event, dict) else ""
        return f"{name}data: {event if isinstance(event, str) else json.dumps(event)}\n\n"

    def new_logprobs(self, choice: int, through: int | None = None) -> list[Json] | None:
        """Returns the unsent log probabilities up to token `through`, or None if none were asked for."""
        output, start = self.outputs[choice], self._scored[choice]
        if output.job.settings.logprobs is None:
            return None
        self._scored[choice] = len(output.tokens) if through is None else max(start, through + 1)
        return openai_logprobs(output, start, self._scored[choice])


def new_id() -> str:
    return secrets.token_hex(12)


def read_sampling(fields: Fields) -> None:
    """Reads OpenAI's sampling fields, and those that llama-server and vLLM add."""
    fields.option("temperature", "top_p", "min_p")
    if (bias := fields.any("logit_bias", [])) != []:
        if not isinstance(bias, dict):
            raise fields.wrong("logit_bias", 'an object such as {"15043": 2}', bias)
        check_count(len(bias), MOST_ITEMS, "tokens", "logit_bias")
        fields.set("logit_bias", bias, "logit_bias")
    if (seed := fields.any("seed")) is not None:
        # OpenAI takes any 64-bit seed. To llama-server, -1 means a random one.
        fields.set("seed", seed % (MAX_SEED + 1) if type(seed) is int and seed != -1 else seed, "seed")
    fields.option("presence_penalty", "frequency_penalty", "repeat_penalty")
    fields.option("repetition_penalty", setting="repeat_penalty")
    if "top_k" in fields:
        fields.set("top_k", 0 if (count := fields.any("top_k")) == -1 else count, "top_k")
    fields.ignore("id_slot", "timings_per_token", "store", "safety_identifier", "keep_alive")
    fields.ignore("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options")
    switches = fields.inner("chat_template_kwargs")
    switches.option("enable_thinking", setting="think")
    read_effort(switches, "reasoning_effort")
    if others := switches.rest():
        fields.set("template_variables", others, "chat_template_kwargs")


def read_stops(fields: Fields, name: str) -> None:
    """Stop texts are limited in number, as every piece of the reply is compared with each."""
    if (given := fields.any(name, "")) != "":
        fields.set("stop", given, name)
        stops: Any = fields.options["stop"]
        check_count(len(stops), MOST_STOPS, "texts", name)
        check_count(max(map(len, stops), default=0), LONGEST_STOP, "characters in one text", name)


def read_silence(fields: Fields, name: str) -> bool:
    """Returns whether the request asks for no tokens. The engine then writes one, which must not be sent."""
    if is_silent := fields.copies(name) == {name: 0}:
        fields.ignore(name)
        fields.options["max_tokens"] = 1
    return is_silent


def read_effort(fields: Fields, name: str) -> None:
    if name in fields:
        effort = _NEAREST_EFFORT.get(word := fields.choice(name, _EFFORTS), word)
        fields.options |= {"reasoning_effort": effort, "think": effort is not None}


def read_format(fields: Fields) -> None:
    """Reads `response_format`, or the field that has its job in another protocol."""
    kind = fields.choice("type", ("text", "json_object", "json_schema"), "text")
    inner = fields.inner("json_schema") if "json_schema" in fields else fields
    if kind == "json_schema" or (kind == "json_object" and "schema" in inner):
        fields.set_json("json_schema", inner.get("schema", dict))
    elif kind == "json_object":
        fields.set_json("json_schema", {"type": "object"})
    inner.ignore("name", "description", "strict")
    inner.finish()
    fields.finish()


def texts_or_ids(fields: Fields, name: str) -> list[str | tuple[int, ...]]:
    """Reads a field that is text or token ids, or a list of either."""

    def are_ids(value: object) -> bool:
        return isinstance(value, list) and bool(value) and all(type(token) is int for token in value)

    given = fields.any(name)
    prompts = given if isinstance(given, list) and given and not are_ids(given) else [given]
    if not all(isinstance(one, str) or are_ids(one) for one in prompts):
        raise fields.wrong(name, "text, token ids, or a list of either", given)
    return [one if isinstance(one, str) else tuple(one) for one in prompts]


def timings(replies: Sequence[Reply]) -> Json:
    """Returns llama-server's `timings`. For several choices, counts are totals and times the longest."""
    cached = sum(reply.cached_tokens for reply in replies)
    read = sum(reply.prompt_tokens for reply in replies) - cached
    written = sum(reply.generated_tokens for reply in replies)
    return {
        "cache_n": cached,
        **_timing("prompt", read, read, max(reply.prompt_seconds for reply in replies)),
        # A first token comes with its prompt, and so is not timed.
        **_timing("predicted", written, written - len(replies), max(one.decode_seconds for one in replies)),
        "draft_n": sum(reply.drafted for reply in replies),
        "draft_n_accepted": sum(reply.accepted for reply in replies),
    }


def _timing(name: str, tokens: int, timed: int, seconds: float) -> Json:
    return {
        f"{name}_n": tokens,
        f"{name}_ms": 1e3 * seconds,
        f"{name}_per_token_ms": 1e3 * seconds / max(timed, 1),
        f"{name}_per_second": timed / seconds if seconds else 0.0,
    }


def openai_logprobs(output: Output, start: int = 0, end: int | None = None) -> list[Json]:
    """Returns the log probabilities of a slice of the tokens, without the token that ends the turn."""

    def entry(found: Json) -> Json:
        return {"token": found["token"], "logprob": found["logprob"], "bytes": [*output.piece(found["id"])]}

    return [
        entry(found) | {"top_logprobs": [*map(entry, found["top"])]}
        for found in output.logprobs(start, end)
        if found["id"] not in output.job.end_tokens
    ]
