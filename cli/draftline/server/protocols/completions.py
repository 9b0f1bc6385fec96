"""OpenAI's `/v1/completions`: a prompt without the chat template, perhaps with a gap to fill."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate

from draftline.engine.reply import Reply
from draftline.engine.request import Completion
from draftline.server.limits import MOST_ANSWERS, check_count
from draftline.server.problems import unsupported
from draftline.server.protocols.choices import WithChoices, finish_reason
from draftline.server.protocols.exchange import Json
from draftline.server.protocols.fields import Fields
from draftline.structured.tool_calls.reading import CallPiece
from draftline.text.detokenizer import Span

_ONLY_FOR_CHAT = ("system", "think", "reasoning_effort", "reasoning_budget", "tools", "chat_template")


class TextCompletion(WithChoices):
    id_prefix, chunk_object = "cmpl-", "text_completion"

    def read(self, fields: Fields) -> Sequence[Completion]:
        fields.options |= {"raw": True, "tool_choice": "auto", **dict.fromkeys(_ONLY_FOR_CHAT)}
        self.read_common(fields)
        if (logprobs := fields.any("logprobs", False)) is not False:
            fields.set("logprobs", 0 if logprobs is True else logprobs, "logprobs")
        fields.only("best_of", self.choices, 1)
        starts, suffix = _starts(fields), fields.get("suffix", str, "") or None
        check_count(len(starts) * self.choices, MOST_ANSWERS, "answers, counting n for each", "prompt")
        self._echoes = [""] * len(starts)
        if fields.get("echo", bool, False):
            self._echoes = [start for start in starts if isinstance(start, str)]
            if len(self._echoes) < len(starts) or fields.options.get("logprobs") is not None:
                raise unsupported("echo with logprobs or token ids", "leave out echo")
        self._offsets: Counter[int] = Counter()
        return [Completion(start, suffix) for start in starts]

    def whole(self, replies: Sequence[Reply]) -> Json:
        choices = [
            self._choice(at, self._echoes[at // self.choices] + reply.text)
            | {"finish_reason": finish_reason(reply)}
            for at, reply in enumerate(replies)
        ]
        return self.envelope("text_completion", choices) | self.totals(replies)

    def opening(self) -> Iterable[Json]:
        for at in range(len(self.outputs)):
            if echo := self._echoes[at // self.choices]:
                yield self.chunk(self._choice(at, echo, through=-1))

    def on_piece(self, choice: int, piece: Span | CallPiece) -> Iterable[Json]:
        assert isinstance(piece, Span)
        yield self.chunk(self._choice(choice, piece.text, piece.at))

    def on_end(self, choice: int, reply: Reply) -> Iterable[Json]:
        yield self.last_chunk(self._choice(choice, ""), reply)

    def _choice(self, at: int, text: str, through: int | None = None) -> Json:
        choice: Json = {"index": at, "text": text, "logprobs": None, "finish_reason": None}
        if (found := self.new_logprobs(at, through)) is not None:
            *offsets, self._offsets[at] = accumulate(
                (len(one["token"]) for one in found), initial=self._offsets[at]
            )
            choice["logprobs"] = {
                "tokens": [one["token"] for one in found],
                "token_logprobs": [one["logprob"] for one in found],
                "top_logprobs": [
                    {top["token"]: top["logprob"] for top in one["top_logprobs"]} for one in found
                ],
                "text_offset": offsets,
            }
        return choice


def _starts(fields: Fields) -> list[str | tuple[int, ...]]:
    """`prompt` is text or token ids, or a list of either."""

    def are_ids(value: object) -> bool:
        return isinstance(value, list) and bool(value) and all(type(token) is int for token in value)

    given = fields.any("prompt")
    prompts = given if isinstance(given, list) and given and not are_ids(given) else [given]
    if not all(isinstance(one, str) or are_ids(one) for one in prompts):
        raise fields.wrong("prompt", "text, token ids, or a list of either", given)
    return [one if isinstance(one, str) else tuple(one) for one in prompts]
