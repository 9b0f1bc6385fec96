"""OpenAI's `/v1/completions`: a prompt without the chat template, perhaps with a gap to fill."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate

from draftline.engine.output import Output
from draftline.engine.reply import Reply
from draftline.engine.request import Completion, ScoredCompletion
from draftline.server.limits import MOST_ANSWERS, check_count
from draftline.server.problems import unsupported
from draftline.server.protocols.choices import WithChoices, finish_reason
from draftline.server.protocols.exchange import WITHOUT_TEMPLATE, Json, read_silence, texts_or_ids
from draftline.server.protocols.fields import Fields
from draftline.structured.tool_calls.reading import CallPiece
from draftline.text.detokenizer import Span


class TextCompletion(WithChoices):
    id_prefix, chunk_object = "cmpl-", "text_completion"

    def read(self, fields: Fields) -> Sequence[Completion]:
        fields.options |= WITHOUT_TEMPLATE
        self._is_silent = read_silence(fields, "max_tokens") if fields.copies("echo").get("echo") else False
        self.read_common(fields)
        if (logprobs := fields.any("logprobs", False)) is not False:
            fields.set("logprobs", 0 if logprobs is True else logprobs, "logprobs")
        fields.only("best_of", self.choices, 1)
        starts, suffix = texts_or_ids(fields, "prompt"), fields.get("suffix", str, "") or None
        check_count(len(starts) * self.choices, MOST_ANSWERS, "answers, counting n for each", "prompt")
        self._starts = starts if fields.get("echo", bool, False) else []
        self._unechoed = {*range(len(self._starts) * self.choices)}
        self._offsets: Counter[int] = Counter()
        is_scored = bool(self._starts) and fields.options.get("logprobs") is not None
        if is_scored and suffix:
            raise unsupported("echo with logprobs and a suffix", "leave out one of the three")
        return [(ScoredCompletion if is_scored else Completion)(start, suffix) for start in starts]

    def whole(self, replies: Sequence[Reply]) -> Json:
        choices = [
            self._choice(at, reply.text) | {"finish_reason": finish_reason(reply)}
            for at, reply in enumerate(replies)
        ]
        return self.envelope("text_completion", choices) | self.totals(replies)

    def on_piece(self, choice: int, piece: Span | CallPiece) -> Iterable[Json]:
        assert isinstance(piece, Span)
        yield self.chunk(self._choice(choice, piece.text, piece.at))

    def on_end(self, choice: int, reply: Reply) -> Iterable[Json]:
        yield self.last_chunk(self._choice(choice, ""), reply)

    def _choice(self, at: int, text: str, through: int | None = None) -> Json:
        """A choice's first text starts with its echo."""
        choice: Json = {"index": at, "text": text, "logprobs": None, "finish_reason": None}
        found = self.new_logprobs(at, through)
        if self._is_silent:
            choice["text"], text, found = "", "", found and []
        if at in self._unechoed:
            self._unechoed.remove(at)
            output, start = self.outputs[at], self._starts[at // self.choices]
            echo = start if isinstance(start, str) else _text(b"".join(map(output.piece, start)))
            choice["text"] = echo + text
            found = None if found is None else _of_prompt(output) + found
        if found is not None:
            *offsets, self._offsets[at] = accumulate(
                (len(one["token"]) for one in found), initial=self._offsets[at]
            )
            choice["logprobs"] = {
                "tokens": [one["token"] for one in found],
                "token_logprobs": [one["logprob"] for one in found],
                "top_logprobs": [
                    None
                    if one["logprob"] is None
                    else {top["token"]: top["logprob"] for top in one["top_logprobs"]}
                    for one in found
                ],
                "text_offset": offsets,
            }
        return choice


def _of_prompt(output: Output) -> list[Json]:
    """Nothing comes before the first token, so it has no probability."""

    def entry(token: int, logprob: float | None) -> Json:
        return {"token": _text(output.piece(token)), "logprob": logprob}

    first, *others = output.job.history[: output.job.prompt_length]
    return [entry(first, None)] + [
        entry(token, found.own) | {"top_logprobs": [entry(*rival) for rival in found.top]}
        for token, found in zip(others, output.job.prompt_scores or (), strict=True)
    ]


def _text(data: bytes) -> str:
    return data.decode(errors="replace")
