"""The tokens proposed for one request in one round."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from draftline.decoding.sampler import Shortlist


class Draw(NamedTuple):
    """A token, and the distribution that it was drawn from."""

    token: int
    drawn_from: Shortlist


@dataclass(frozen=True)
class Proposal:
    """A tree of guesses at what follows the history. Plain decoding is the empty one.

    The main model scores one row a node: row 0 follows the history, and row i follows `tokens[i - 1]`.
    """

    tokens: Sequence[int] = ()
    parents: Sequence[int] = ()
    """The parent row of each token. It always comes before the token's own row."""
    sources: Sequence[str] = ()
    """The drafter that gets the credit for each token."""
    draws: Mapping[int, Draw] = field(default_factory=dict)
    """The guesses that were sampled, by parent row. Some may have been left out of the tree afterwards."""

    @cached_property
    def children(self) -> list[dict[int, int]]:
        """For each row, the tokens guessed there and their own rows."""
        children: list[dict[int, int]] = [{} for _ in range(len(self.tokens) + 1)]
        for row, (parent, token) in enumerate(zip(self.parents, self.tokens, strict=True), 1):
            children[parent][token] = row
        return children

    @property
    def depth(self) -> int:
        depths = [0]
        for parent in self.parents:
            depths.append(depths[parent] + 1)
        return max(depths)
