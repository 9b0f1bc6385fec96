"""A grammar that holds only for the answer, and lets the model reason before that."""

from collections.abc import Callable, Container
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from draftline.decoding.constraint import Either, Forced, GrammarState
from draftline.text.reasoning import Format

TextOf = Callable[[int], bytes]


def reasoning_first(
    answer: GrammarState, markers: Format, text_of: TextOf, end_tokens: Container[int], *, is_open: bool
) -> GrammarState:
    """`text_of` spells a token as `markers` do, in `encoded` form. With `is_open`, reasoning has begun."""

    thinking = _Thinking(text_of, encoded(markers.closes), encoded(markers.before_answer), end_tokens, answer)
    if is_open:
        return thinking
    header = markers.before_answer.removeprefix(markers.next_message) if markers.next_message else ""
    return Either(
        [_spelling(text_of, encoded(markers.opens), thinking), _spelling(text_of, encoded(header), answer)]
    )


def _spelling(text_of: TextOf, text: bytes, then: GrammarState) -> GrammarState:
    return _Spelling(text_of, text, then) if text else then


def encoded(text: str) -> bytes:
    """With the marks of control tokens too."""
    return text.encode(errors="surrogatepass")


@dataclass(frozen=True)
class _Spelling:
    """Exactly this text comes next."""

    text_of: TextOf
    rest: bytes
    then: GrammarState

    def allows(self, tokens: NDArray[np.intp]) -> NDArray[np.bool_]:
        return np.array([self._fits(self.text_of(token)) for token in tokens.tolist()], np.bool_)

    def after(self, token: int) -> GrammarState | None:
        if not self._fits(text := self.text_of(token)):
            return None
        return _spelling(self.text_of, self.rest[len(text) :], self.then)

    def forced(self) -> Forced:
        return []

    def _fits(self, text: bytes) -> bool:
        return bool(text) and self.rest.startswith(text)


@dataclass(frozen=True)
class _Thinking:
    """Anything comes next, up to the closing marker. The reply may not end before it has its answer."""

    text_of: TextOf
    closes: bytes
    before_answer: bytes
    end_tokens: Container[int]
    then: GrammarState
    tail: bytes = b""
    """The text so far, as far as it could be the start of the marker."""

    def allows(self, tokens: NDArray[np.intp]) -> NDArray[np.bool_]:
        return np.array([self._fits(token) for token in tokens.tolist()], np.bool_)

    def after(self, token: int) -> GrammarState | None:
        if not self._fits(token):
            return None
        text, closes, after = (self.tail + self.text_of(token)).partition(self.closes)
        if closes:
            return _spelling(self.text_of, self.before_answer[len(after) :], self.then)
        return replace(self, tail=text[1 - len(self.closes) :])

    def forced(self) -> Forced:
        return []

    def _fits(self, token: int) -> bool:
        """Anything else that a token had after the marker would escape the grammar."""
        after = (self.tail + self.text_of(token)).partition(self.closes)[2]
        return token not in self.end_tokens and self.before_answer.startswith(after)
