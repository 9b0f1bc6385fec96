"""Reads and answers requests to OpenAI's `/v1/embeddings` and Ollama's `/api/embed`."""

import base64

from draftline.engine.embeddings import Embedded, Embeddings
from draftline.server import limits
from draftline.server.protocols.exchange import Json, texts_or_ids
from draftline.server.protocols.fields import Fields

_MOST_TEXTS = 2048


class EmbeddingRequest:
    """Call `embed` for each of `texts`, and then `answer`."""

    def __init__(self, fields: Fields, model: Embeddings, *, is_ollama: bool) -> None:
        self._fields, self._model, self._is_ollama = fields, model, is_ollama
        is_empty = is_ollama and fields.copies("input").get("input") in (None, "", [])
        self.texts = [] if is_empty else texts_or_ids(fields, "input")
        limits.check_count(len(self.texts), _MOST_TEXTS, "texts", "input")
        limits.check_text(self.texts, {}, 1, model.context_size)
        self._may_cut = fields.get("truncate", bool, is_ollama)
        self._width = fields.get("dimensions", int, model.width)
        if not 1 <= self._width <= model.width:
            raise fields.wrong("dimensions", f"from 1 to {model.width}", self._width)
        self._is_base64 = fields.choice("encoding_format", ("float", "base64"), "float") == "base64"
        fields.ignore("input", "user", "keep_alive", "options")
        fields.finish()
        self._found: list[Embedded] = []

    def embed(self, text: str | tuple[int, ...]) -> None:
        self._found.append(one := self._model.embed(text, may_cut=self._may_cut, width=self._width))
        if one.is_cut:
            self._fields.pass_over(f"input: all after {self._model.context_size} tokens")

    def answer(self) -> Json:
        tokens, name = sum(one.tokens for one in self._found), self._model.name
        vectors = [
            base64.b64encode(one.vector.astype("<f4").tobytes()).decode()
            if self._is_base64
            else one.vector.tolist()
            for one in self._found
        ]
        if self._is_ollama:
            return {"model": name, "embeddings": vectors, "prompt_eval_count": tokens}
        data = [{"object": "embedding", "index": at, "embedding": one} for at, one in enumerate(vectors)]
        usage = {"prompt_tokens": tokens, "total_tokens": tokens}
        return {"object": "list", "data": data, "model": name, "usage": usage}
