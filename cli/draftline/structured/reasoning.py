"""Grammar states that let a model reason before its constrained answer, or end its reasoning early."""

from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from string import whitespace

import numpy as np
from numpy.typing import NDArray

from draftline.decoding.constraint import Either, Forced, GrammarState
from draftline.structured.token_masks import TokenMask
from draftline.text.reasoning import Format

TextOf = Callable[[int], str]


def reasoning_first(
    answer: GrammarState, markers: Format, text_of: TextOf, end_tokens: Container[int], *, is_open: bool
) -> GrammarState:
    """Returns a state that allows reasoning, and then requires `answer`. With `is_open`, reasoning has begun.

    `text_of` must spell a control token as `markers` do.
    """
    thinking = _Thinking(text_of, markers.closes, markers.before_answer, end_tokens, answer)
    if is_open:
        return thinking
    header = markers.before_answer.removeprefix(markers.next_message) if markers.next_message else ""
    return Either([_literal(text_of, markers.opens, thinking), _literal(text_of, header, answer)])


def _literal(text_of: TextOf, text: str, then: GrammarState) -> GrammarState:
    return _Literal(text_of, text, then) if text else then


class Anything:
    """A state that allows any text. Its subclasses allow less."""

    def allows(self, tokens: NDArray[np.intp]) -> NDArray[np.bool_]:
        return np.ones(len(tokens), np.bool_)

    def after(self, token: int) -> GrammarState | None:
        return self

    def forced(self) -> Forced:
        return []


@dataclass(frozen=True)
class _Literal(Anything):
    """A state in which exactly the text `rest` must come next."""

    text_of: TextOf
    rest: str
    then: GrammarState

    def allows(self, tokens: NDArray[np.intp]) -> NDArray[np.bool_]:
        return np.array([*map(self._fits, tokens.tolist())], np.bool_)

    def after(self, token: int) -> GrammarState | None:
        rest = self.rest[len(self.text_of(token)) :]
        return _literal(self.text_of, rest, self.then) if self._fits(token) else None

    def _fits(self, token: int) -> bool:
        return bool(text := self.text_of(token)) and self.rest.startswith(text)


@dataclass(frozen=True)
class _Thinking(Anything):
    """A state that allows anything up to the closing marker, except ending the reply before its answer."""

    text_of: TextOf
    closes: str
    before_answer: str
    end_tokens: Container[int]
    then: GrammarState
    tail: str = ""
    """The last few characters of the text, which could be the start of the closing marker."""

    def allows(self, tokens: NDArray[np.intp]) -> NDArray[np.bool_]:
        return np.array([*map(self._fits, tokens.tolist())], np.bool_)

    def after(self, token: int) -> GrammarState | None:
        if not self._fits(token):
            return None
        text, closes, after = (self.tail + self.text_of(token)).partition(self.closes)
        if closes:
            return _literal(self.text_of, self.before_answer[len(after) :], self.then)
        return replace(self, tail=text[1 - len(self.closes) :])

    def _fits(self, token: int) -> bool:
        """Refuses end tokens, and tokens whose text after the marker would escape the grammar."""
        after = (self.tail + self.text_of(token)).partition(self.closes)[2]
        return token not in self.end_tokens and self.before_answer.startswith(after)


@dataclass(frozen=True)
class Budget:
    """Like `inner`, except that after `left` tokens of reasoning only the closing marker may come."""

    inner: GrammarState
    text_of: TextOf
    opens: str
    """The part of the opening marker that is still to come. A reply that lacks it has no reasoning."""
    closes: str
    left: int
    tail: str = ""

    def allows(self, tokens: NDArray[np.intp]) -> NDArray[np.bool_]:
        if self.left > 0 or self.opens:
            return self.inner.allows(tokens)
        begun = max(length for length in range(len(self.closes)) if self.tail.endswith(self.closes[:length]))
        return self.inner.allows(tokens) & _Literal(self.text_of, self.closes[begun:], self).allows(tokens)

    def after(self, token: int) -> GrammarState | None:
        if not (self.allows(np.array([token]))[0] and (inner := self.inner.after(token))):
            return None
        if self.opens:
            text = self.text_of(token).lstrip(whitespace)
            may_open = self.opens.startswith(text) or text.startswith(self.opens)
            return replace(self, inner=inner, opens=self.opens[len(text) :]) if may_open else inner
        is_calling = isinstance(inner, TokenMask) and inner.text.watched is None
        if self.closes in (text := self.tail + self.text_of(token)) or is_calling:
            return inner
        return replace(self, inner=inner, left=self.left - 1, tail=text[-len(self.closes) :])

    def forced(self) -> Forced:
        return self.inner.forced()
