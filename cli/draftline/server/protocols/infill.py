"""Reads and answers requests to llama-server's `/infill`, which editors use to complete code."""

from collections.abc import Iterable, Sequence

from draftline.engine.reply import Reply
from draftline.engine.request import Completion
from draftline.server.protocols.exchange import (
    WITHOUT_TEMPLATE,
    Exchange,
    Json,
    read_sampling,
    read_silence,
    read_stops,
    timings,
)
from draftline.server.protocols.fields import Fields
from draftline.structured.tool_calls.reading import CallPiece
from draftline.text.detokenizer import Span


class Infill(Exchange):
    id_prefix = ""

    def read(self, fields: Fields) -> Sequence[Completion]:
        fields.options |= WITHOUT_TEMPLATE
        read_sampling(fields)
        read_stops(fields, "stop")
        # With no tokens to write, an editor has its open files read ahead of time.
        self._is_silent = read_silence(fields, "n_predict")
        fields.option("max_tokens", "n_predict", setting="max_tokens")
        others = [
            f"{one.get('filename', str, '')}\n{one.get('text', str)}\n"
            for one in (fields.each("input_extra") if "input_extra" in fields else ())
        ]
        before = "".join([*others, fields.get("input_prefix", str, ""), fields.get("prompt", str, "")])
        return [Completion(before, fields.get("input_suffix", str, ""))]

    def whole(self, replies: Sequence[Reply]) -> Json:
        return self._last(replies[0]) | {"content": "" if self._is_silent else replies[0].text}

    def on_piece(self, choice: int, piece: Span | CallPiece) -> Iterable[Json]:
        if isinstance(piece, Span) and not self._is_silent:
            yield {"content": piece.text, "stop": False}

    def on_end(self, choice: int, reply: Reply) -> Iterable[Json]:
        yield self._last(reply)

    def _last(self, reply: Reply) -> Json:
        word = self.outputs[0].stop_string
        return {
            "content": "",
            "stop": True,
            "model": self.model,
            "stop_type": "word" if word else "eos" if reply.finish_reason == "stop" else "limit",
            "stopping_word": word or "",
            "tokens_evaluated": reply.prompt_tokens,
            "tokens_cached": reply.cached_tokens,
            "tokens_predicted": 0 if self._is_silent else reply.generated_tokens,
            "truncated": False,
            "timings": timings([reply]),
        }
