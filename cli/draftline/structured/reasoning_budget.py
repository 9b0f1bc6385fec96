"""End a model's reasoning after a number of tokens, by allowing nothing but its closing marker."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from draftline.decoding.constraint import Forced, GrammarState
from draftline.structured.reasoning_first import TextOf


@dataclass(frozen=True)
class Budgeted:
    """Implements `constraint.GrammarState`, on top of any `inner` one."""

    inner: GrammarState | None
    text_of: TextOf
    opens: bytes
    """The part of the opening marker that is still to come. A reply that lacks it has no reasoning."""
    closes: bytes
    left: int
    tail: bytes = b""

    def allows(self, tokens: NDArray[np.intp]) -> NDArray[np.bool_]:
        allowed = self.inner.allows(tokens) if self.inner else np.ones(len(tokens), np.bool_)
        if self.left <= 0 and not self.opens:
            due = self._due()
            allowed &= [
                bool(text := self.text_of(token)) and due.startswith(text) for token in tokens.tolist()
            ]
        return allowed

    def after(self, token: int) -> GrammarState | None:
        if not self.allows(np.array([token]))[0]:
            return None
        inner, text = self.inner and self.inner.after(token), self.text_of(token)
        if self.opens:
            text = text.lstrip()
            if not (self.opens.startswith(text) or text.startswith(self.opens)):
                return inner or _Anything()
            return replace(self, inner=inner, opens=self.opens[len(text) :])
        if self.closes in self.tail + text:
            return inner or _Anything()
        return replace(self, inner=inner, left=self.left - 1, tail=(self.tail + text)[-len(self.closes) :])

    def forced(self) -> Forced:
        return self.inner.forced() if self.inner else []

    def _due(self) -> bytes:
        """Returns the part of the closing marker that is still to be written."""
        begun = max(length for length in range(len(self.closes)) if self.tail.endswith(self.closes[:length]))
        return self.closes[begun:]


class _Anything:
    def allows(self, tokens: NDArray[np.intp]) -> NDArray[np.bool_]:
        return np.ones(len(tokens), np.bool_)

    def after(self, token: int) -> GrammarState:
        return self

    def forced(self) -> Forced:
        return []
