"""llguidance, run over bytes.

Its vocabulary here is the 256 bytes, and not the model's. The sampler asks only about a few dozen likely
tokens at each step, so no mask over the whole vocabulary is needed. And a tool call that is not written in
JSON can be translated on its way in.
"""

import json
from functools import cache, lru_cache
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from draftline.structured.schema.document import Schema, UnsupportedError

# Bounded, or a model that is kept from what it wants to say would write spaces for ever.
_OPTIONS = {"whitespace_pattern": r"[ ]|\n[ \t]{0,20}", "json_allow_general_unicode_escapes": True}
_UNSATISFIABLE = "Unsatisfiable"


class _Bytes:
    tokens = (*(bytes([byte]) for byte in range(256)), b"<end>")
    eos_token_id, bos_token_id, special_token_ids = 256, None, (256,)

    def __call__(self, text: bytes | str) -> list[int]:
        return [*(text.encode() if isinstance(text, str) else text)]


@cache
def _tokenizer() -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_Bytes()), slices=[])


def compiled(schema: Schema) -> LLMatcher:
    return _compiled(json.dumps(schema))


def _compiled(text: str) -> LLMatcher:
    limits = LLParserLimits(verbose_errors=False, max_items_in_row=50_000, step_max_items=500_000)
    try:
        grammar = LLMatcher.grammar_from_json_schema(text, overrides=_OPTIONS)  # type: ignore[arg-type]
    except ValueError as error:
        raise UnsupportedError(f"llguidance refuses it ({_cause(str(error))})") from None
    matcher = LLMatcher(_tokenizer(), grammar, log_level=0, limits=limits)
    if matcher.is_error():
        raise UnsupportedError(f"llguidance refuses it ({_cause(matcher.get_error())})")
    return matcher


def _cause(message: Any) -> str:
    lines = message.strip().splitlines()
    return str(next((line for line in lines if line.startswith("error: ")), lines[0]))[:200]


def is_possible(schema: Schema) -> bool:
    """Whether any value satisfies the schema. Raises `UnsupportedError` if llguidance cannot enforce it."""
    return len(schema) == 1 or _is_possible(json.dumps(schema))


@lru_cache(maxsize=256)
def _is_possible(text: str) -> bool:
    try:
        _compiled(text)
    except UnsupportedError as error:
        if _UNSATISFIABLE in str(error):
            return False
        raise
    return True


class Matcher:
    """Answers questions about any start of a valid text. It rolls back and reads on to get there."""

    def __init__(self, fresh: LLMatcher) -> None:
        self._fresh, self._matcher, self._text = fresh, fresh.deep_copy(), b""

    def accepts(self, text: bytes, more: bytes) -> bool:
        return self._at(text).validate_tokens([*more]) == len(more)

    def is_complete(self, text: bytes) -> bool:
        return self._at(text).is_accepting()

    def forced(self, text: bytes) -> bytes:
        """What has to come next."""
        return self._at(text).compute_ff_bytes()

    def _at(self, text: bytes) -> LLMatcher:
        if self._matcher.is_error():  # It met one of its limits, which then counts as a refusal.
            self._matcher, self._text = self._fresh.deep_copy(), b""
        if text is not self._text:
            shared = min(len(text), len(self._text))
            while text[:shared] != self._text[:shared]:
                shared = max(shared - 8, 0)
            self._matcher.rollback(len(self._text) - shared)
            self._matcher.consume_tokens([*text[shared:]])
            self._text = text
        return self._matcher
