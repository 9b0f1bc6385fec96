"""The tokens proposed for one round, and what proposes them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Draft:
    """Guesses at what follows the history: a tree with one branch. Plain decoding is the empty draft.

    The main model scores one row a node: row 0 follows the history, row i follows `tokens[i - 1]`.
    """

    tokens: tuple[int, ...] = ()

    def child(self, row: int, token: int) -> int | None:
        """The row that scores what follows if `token` is picked from `row`; None if it was not drafted."""
        return row + 1 if self.tokens[row : row + 1] == (token,) else None


class Drafter(Protocol):
    """Made for one request."""

    def read(self, prompt: Sequence[int]) -> None:
        """Do the prompt's share of the work, before the first token."""
        ...

    def propose(self, history: Sequence[int], depth: int) -> Draft:
        """Guess at most `depth` tokens ahead."""
        ...

    def finish(self, history: Sequence[int]) -> None:
        """The request is over, and `history` is all that was committed."""
        ...
