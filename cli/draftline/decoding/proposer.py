"""The interface through which the scheduler gets drafts. `drafting.planner.Planner` implements it."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from draftline.decoding.job import Job
from draftline.decoding.model import Rows
from draftline.decoding.proposal import Proposal


class Load(NamedTuple):
    """A pass of the main model, before any drafts are added to it."""

    tokens: float
    """The tokens that it is sure to process: one for each request that is writing, plus prompt tokens."""
    width: int
    room: int
    """The most tokens that drafts may add."""
    leaves: int
    """The most branches that drafts may add."""


class Proposer(Protocol):
    def useful_requests(self) -> int:
        """How many requests are worth having in one pass."""
        ...

    def join(self, job: Job) -> None: ...

    def leave(self, job: Job, *, store: bool) -> None:
        """Called when a job ends or is set aside. With `store`, its prompt is worth saving to disk."""

    def read_prompts(self, lengths: Mapping[Job, int], batch_size: int) -> None:
        """Called before the main model reads histories up to `lengths`. `batch_size` jobs are running."""

    def propose(self, jobs: Sequence[Job], load: Load) -> list[Proposal]:
        """Returns a proposal for each of `jobs`, which are the ones that are writing."""
        ...

    def observe(self, rows: Sequence[Rows], width: int, seconds: float, *, had_prompts: bool) -> None:
        """Called after each pass of the main model. `rows` has the logits for each of the last proposals."""
