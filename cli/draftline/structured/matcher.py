"""Runs llguidance over the bytes of a reply, to say which may come next under a schema or a grammar.

Its vocabulary here is the 256 bytes, and not the model's. The sampler asks only about a few dozen likely
tokens at each step, so no mask over the whole vocabulary is needed. And a tool call that is not written in
JSON can be translated on its way in.
"""

import math
import time
from collections.abc import Sequence
from functools import lru_cache
from itertools import compress

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

FIRST_SPECIAL = 257
"""After the bytes and the end of the text come special symbols, which only a grammar can name."""

_LIMITS = LLParserLimits(verbose_errors=False, max_items_in_row=50_000, step_max_items=500_000)
_USUAL_SECONDS = 0.002


class UnsupportedError(Exception):
    """Its text says what in a schema or a grammar cannot be enforced."""


class _Bytes:
    eos_token_id, bos_token_id = 256, None

    def __init__(self, specials: int) -> None:
        self.special_token_ids = [*range(256, FIRST_SPECIAL + specials)]
        self.tokens = [
            *(bytes([byte]) for byte in range(256)),
            *(b"<%d>" % n for n in self.special_token_ids),
        ]

    def __call__(self, text: bytes | str) -> list[int]:
        return [*(text.encode() if isinstance(text, str) else text)]


@lru_cache(maxsize=4)
def _tokenizer(specials: int) -> LLTokenizer:
    return LLTokenizer(TokenizerWrapper(_Bytes(specials)), slices=[])


def fresh_matcher(grammar: str, specials: int = 0) -> LLMatcher:
    """Compiles a grammar in one of llguidance's formats. Other threads run meanwhile."""
    if (matcher := LLMatcher(_tokenizer(specials), grammar, log_level=0, limits=_LIMITS)).is_error():
        cause = matcher.get_error().strip().partition("\n")[0]
        raise UnsupportedError(f"llguidance refuses it ({cause[:200]})")
    return matcher


class Matcher:
    """Answers questions about any start of a valid text. It rolls back and reads on to get there.

    Once its unusually slow checks at one place in the text add up to `patience` seconds, it accepts nothing.
    """

    def __init__(self, fresh: LLMatcher, patience: float = math.inf) -> None:
        self._patience = patience
        self._fresh, self._matcher = fresh, fresh.deep_copy()
        self._text: Sequence[int] = ()
        self._furthest, self._slow_seconds = 0, 0.0

    def accepts(self, text: Sequence[int], more: Sequence[int]) -> bool:
        if self._slow_seconds > self._patience:
            return False
        if len(text) > self._furthest:
            self._furthest, self._slow_seconds = len(text), 0.0
        began = time.thread_time()
        fits = self._at(text).validate_tokens([*more]) == len(more)
        self._slow_seconds += max(time.thread_time() - began - _USUAL_SECONDS, 0)
        return fits

    def next_bytes(self, text: Sequence[int]) -> bytes:
        """The bytes that may come next."""
        bias = self._at(text).compute_logit_bias() if self._slow_seconds <= self._patience else b""
        return bytes(compress(range(256), bias))

    def is_complete(self, text: Sequence[int]) -> bool:
        return self._at(text).is_accepting()

    def forced(self, text: Sequence[int]) -> bytes:
        """What has to come next."""
        return self._at(text).compute_ff_bytes()

    def _at(self, text: Sequence[int]) -> LLMatcher:
        if self._matcher.is_error():  # It met one of its limits, which then counts as a refusal.
            self._matcher, self._text = self._fresh.deep_copy(), ()
        if text is not self._text:
            shared = min(len(text), len(self._text))
            while shared and text[:shared] != self._text[:shared]:
                shared = max(shared - 8, 0)
            self._matcher.rollback(len(self._text) - shared)
            self._matcher.consume_tokens([*text[shared:]])
            self._text = text
        return self._matcher
