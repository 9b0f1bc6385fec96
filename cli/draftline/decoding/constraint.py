"""A grammar's say in which tokens may come next: after the committed text, and after guesses beyond it."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from draftline.errors import RunError


class GrammarState(Protocol):
    """A place in a grammar. It never changes, so nothing has to be rolled back."""

    def allows(self, tokens: NDArray[np.intp]) -> NDArray[np.bool_]: ...

    def after(self, token: int) -> "GrammarState | None":
        """None if the token is not allowed."""
        ...


class Constraint:
    def __init__(self, start: GrammarState, prompt_length: int) -> None:
        self._committed = prompt_length
        self._states: dict[tuple[int, ...], GrammarState | None] = {(): start}
        """By the tokens guessed beyond the committed ones."""

    def commit(self, token: int) -> None:
        if (state := self._after((token,))) is None:
            raise RunError("The grammar asks for text that this model has no token for: loosen it.")
        self._states = {(): state}
        self._committed += 1

    def allows(self, recent: Sequence[int], position: int, tokens: NDArray[np.intp]) -> NDArray[np.bool_]:
        """At `position`, after a text that ends in `recent`. A guess that it cannot place may be anything."""
        ahead = position - self._committed
        state = self._after(tuple(recent[len(recent) - ahead :])) if 0 <= ahead <= len(recent) else None
        return state.allows(tokens) if state else np.ones(len(tokens), np.bool_)

    def _after(self, guessed: tuple[int, ...]) -> GrammarState | None:
        if guessed not in self._states:
            before = self._after(guessed[:-1])
            self._states[guessed] = before and before.after(guessed[-1])
        return self._states[guessed]
