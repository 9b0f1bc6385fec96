"""Tracks which tokens a grammar allows, both after the committed text and after drafted tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from draftline.errors import DeadEndError

Forced = list[tuple[int, float]]
"""Tokens that could start the text that a grammar forces next, each with a confidence, best first."""


class GrammarState(Protocol):
    """A position in a grammar. It is immutable, so nothing has to be rolled back."""

    def allows(self, tokens: NDArray[np.intp]) -> NDArray[np.bool_]: ...

    def after(self, token: int) -> "GrammarState | None":
        """Returns the state after `token`, or None if the token is not allowed."""
        ...

    def forced(self) -> Forced: ...


@dataclass(frozen=True)
class Either:
    states: Sequence[GrammarState]

    def allows(self, tokens: NDArray[np.intp]) -> NDArray[np.bool_]:
        allowed: NDArray[np.bool_] = np.logical_or.reduce([state.allows(tokens) for state in self.states])
        return allowed

    def after(self, token: int) -> GrammarState | None:
        states = [following for state in self.states if (following := state.after(token))]
        return Either(states) if len(states) > 1 else next(iter(states), None)

    def forced(self) -> Forced:
        return []


class Constraint:
    def __init__(self, start: GrammarState, prompt_length: int) -> None:
        self._committed = prompt_length
        self._states: dict[tuple[int, ...], GrammarState | None] = {(): start}
        """The grammar's states, keyed by the tokens drafted after the committed text."""

    def commit(self, token: int) -> None:
        if (state := self._after((token,))) is None:
            raise DeadEndError(
                "The grammar or schema asks for text that this model has no token for, or that cannot follow "
                "what it has written, or is too ambiguous to follow: simplify it, or try another seed."
            )
        self._states = {(): state}
        self._committed += 1

    def allows(self, recent: Sequence[int], position: int, tokens: NDArray[np.intp]) -> NDArray[np.bool_]:
        """Returns which of `tokens` are allowed at `position`, after a text that ends in `recent`.

        If the grammar's state there is unknown, such as after a forbidden guess, all of them are allowed.
        """
        state = self._at(recent, position)
        return state.allows(tokens) if state else np.ones(len(tokens), np.bool_)

    def forced(self, recent: Sequence[int], position: int) -> Forced:
        state = self._at(recent, position)
        return state.forced() if state else []

    def _at(self, recent: Sequence[int], position: int) -> GrammarState | None:
        ahead = position - self._committed
        return self._after(tuple(recent[len(recent) - ahead :])) if 0 <= ahead <= len(recent) else None

    def _after(self, guessed: tuple[int, ...]) -> GrammarState | None:
        if guessed not in self._states:
            before = self._after(guessed[:-1])
            self._states[guessed] = before and before.after(guessed[-1])
        return self._states[guessed]
