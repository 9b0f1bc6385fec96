"""Runs llguidance over the bytes of a reply, to say which may come next under a JSON Schema.

Its vocabulary here is the 256 bytes, and not the model's. The sampler asks only about a few dozen likely
tokens at each step, so no mask over the whole vocabulary is needed. And a tool call that is not written in
JSON can be translated on its way in.
"""

import json
from functools import cache, lru_cache
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

# Bounded, or a model that is kept from what it wants to say would write spaces for ever.
_OPTIONS = {"whitespace_pattern": r"[ ]|\n[ \t]{0,20}", "json_allow_general_unicode_escapes": True}
_LIMITS = LLParserLimits(verbose_errors=False, max_items_in_row=50_000, step_max_items=500_000)


class UnsupportedError(Exception):
    """Its text says what in a schema cannot be enforced."""


class _Bytes:
    tokens = (*(bytes([byte]) for byte in range(256)), b"<end>")
    eos_token_id, bos_token_id, special_token_ids = 256, None, (256,)

    def __call__(self, text: bytes | str) -> list[int]:
        return [*(text.encode() if isinstance(text, str) else text)]


@cache
def _tokenizer() -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_Bytes()), slices=[])


def compiled(schema: dict[str, Any]) -> LLMatcher:
    """Returns a matcher at the start of a text. Other threads run while it is built."""
    grammar = json.dumps({"grammars": [{"json_schema": schema | {"x-guidance": _OPTIONS}}]})
    if (matcher := LLMatcher(_tokenizer(), grammar, log_level=0, limits=_LIMITS)).is_error():
        cause = matcher.get_error().strip().partition("\n")[0]
        raise UnsupportedError(f"llguidance refuses it ({cause[:200]})")
    return matcher


def is_possible(schema: dict[str, Any]) -> bool:
    """Whether any value satisfies the schema. Raises `UnsupportedError` if llguidance cannot enforce it."""
    return len(schema) == 1 or _is_possible(json.dumps(schema))


@lru_cache(maxsize=1024)
def _is_possible(text: str) -> bool:
    try:
        compiled(json.loads(text))
    except UnsupportedError as error:
        if "Unsatisfiable" in str(error):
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
