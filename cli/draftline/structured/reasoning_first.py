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
    """Returns a state that allows reasoning, and then requires `answer`. With `is_open`, reasoning has begun.

    `text_of` must spell a token as `markers` do, in `encoded` form.
    """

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
    """Encodes text as UTF-8, including the lone surrogates that stand for control tokens."""
    return text.encode(errors="surrogatepass")


@dataclass(frozen=True)
class _Spelling:
    """A state in which exactly the text `rest` must come next."""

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
    """A state that allows anything up to the closing marker, except ending the reply before its answer."""

    text_of: TextOf
    closes: bytes
    before_answer: bytes
    end_tokens: Container[int]
    then: GrammarState
    tail: bytes = b""
    """The last few bytes of the text, which could be the start of the closing marker."""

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
        """Refuses end tokens, and tokens whose text after the marker would escape the grammar."""
        after = (self.tail + self.text_of(token)).partition(self.closes)[2]
        return token not in self.end_tokens and self.before_answer.startswith(after)
