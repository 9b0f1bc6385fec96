"""The drafters' interfaces. A drafter guesses the token that follows a node of the tree."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from draftline.decoding.job import Job
from draftline.decoding.model import Logits
from draftline.decoding.sampler import PENALTY_WINDOW, Sampler, Shortlist

Guess = tuple[int, float]
"""A token, and its drafter's confidence between 0 and 1. The planner learns what that is worth."""

SHORTLIST = 16
"""How many of a row's likeliest tokens are worth keeping for guesses."""

_MOST_GUESSES, _LEAST_CONFIDENCE = 10, 0.004


class Node:
    """A node of a draft tree: the history, plus the drafted tokens that lead here. It lives for one round."""

    __slots__ = ("parent", "position", "recent")

    def __init__(self, recent: Sequence[int], position: int, parent: "Node | None" = None) -> None:
        self.recent = tuple(recent[-PENALTY_WINDOW:])
        self.position = position
        """The position of the token that follows this node."""
        self.parent = parent

    def child(self, token: int) -> "Node":
        return Node((*self.recent, token), self.position + 1, self)


class Drafter:
    """Guesses tokens for one request."""

    name: str
    learns = False
    """Whether it wants calls of `learn`, for which every scored row must be searched."""

    def follow(self, history: Sequence[int]) -> None:
        """Called at the start of each round. Each `history` extends the previous one."""

    def guess(self, node: Node) -> list[Guess]:
        """Returns guesses at the token after `node`, best first. The node's parent is always asked first."""
        raise NotImplementedError

    def learn(self, node: Node, scored: Shortlist, *, by_main: bool) -> None:
        """Called when the main model (`by_main`) or the draft model has scored what follows `node`."""


class ModelDrafter(Drafter):
    """A drafter whose guesses take a pass. It guesses only at the nodes that the planner has had it read."""

    @property
    def room(self) -> int:
        """How many more nodes it can read in this round."""
        raise NotImplementedError

    def settle(self) -> int:
        """Forget the last round's nodes. Returns how many tokens of the history it has yet to read."""
        raise NotImplementedError

    def fewest_unread(self) -> int:
        """Returns the least that `settle` could give after `read_at_most`."""
        raise NotImplementedError

    def read_at_most(self, tokens: int) -> int:
        """Leaves old text out, or takes it back, so that about `tokens` are unread. Returns how many are."""
        raise NotImplementedError

    def readable(self, nodes: Iterable[Node]) -> set[Node]:
        """Returns the unread `nodes` that it could read in one pass. `nodes` must list parents first."""
        raise NotImplementedError

    def has_read(self, node: Node) -> bool:
        raise NotImplementedError

    def is_sure(self, logits: Logits) -> bool:
        """Whether a row of its scores meets `--draft-p-min`."""
        raise NotImplementedError

    def digest(self, node: Node, logits: Logits) -> Shortlist:
        """Turn a row of its scores into its guesses for that node."""
        raise NotImplementedError


class Ask(NamedTuple):
    """Nodes for one request's drafter to read. Parents come first, and the root first of all."""

    job: Job
    nodes: Sequence[Node]
    earlier: int = 0
    """How many tokens of the history before the root are to be scored too."""


class Source(Protocol):
    """The model behind a model drafter. All requests share it, and its passes."""

    name: str
    width: int
    """How many tokens its last pass read. It is 0 if the last call needed no pass."""
    reach: int
    """How many tokens ahead one pass lets it guess."""
    most_probed: int
    """How many of the latest tokens it is tested on while it is paused."""
    can_start_late: bool
    """Whether it can leave a prompt unread until the answer has begun, and then read only its end."""

    @property
    def was_cold(self) -> bool:
        """See `Model.was_cold`."""
        ...

    def join(self, job: Job) -> ModelDrafter: ...

    def leave(self, job: Job, *, store: bool) -> None: ...

    def read_prompts(self, lengths: Mapping[Job, int]) -> bool:
        """Read each history up to a length. Returns whether that took a pass."""
        ...

    def score(self, asks: Sequence[Ask]) -> dict[Job, Logits]:
        """Runs one pass. An ask that does not fit is left out, and its drafter's `room` becomes 0."""
        ...

    def forget(self) -> None:
        """Drops whatever finished requests have left in the cache."""


def guesses_from(scored: Shortlist, position: int, sampler: Sampler, trust: float = 1.0) -> list[Guess]:
    """Turns a shortlist into guesses, adding the same Gumbel noise that the main model will use.

    The only uncertainty left is how the main model's logits differ from these.
    """
    scores = sampler.perturbed(scored, position)
    if sampler.temperature:
        # Noise cannot save a token that the filters drop, so one below their cut here is marked down.
        cut = sampler.filtered(scored).scores[-1]
        scores = scores + np.minimum(scored.scores - cut, 0) / 2
    ranked = sorted(zip(scores.tolist(), scored.tokens.tolist(), strict=True), reverse=True)
    weights = [math.exp(score - ranked[0][0]) for score, _ in ranked]
    scale = trust / sum(weights)
    return [
        (token, weight * scale)
        for (_, token), weight in zip(ranked[:_MOST_GUESSES], weights, strict=False)
        if weight * scale >= _LEAST_CONFIDENCE
    ]
