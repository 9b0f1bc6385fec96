"""What the scheduler asks of whatever drafts for it. `drafting.planner.Planner` is that."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

from draftline.decoding.job import Job
from draftline.decoding.model import Logits
from draftline.decoding.proposal import Proposal


class Load(NamedTuple):
    """A pass of the main model, before any drafts are added to it."""

    tokens: float
    """What it is sure to get done: a token for each request that is writing, and those of prompts."""
    width: int
    room: int
    """The most tokens that drafts may add."""
    leaves: int
    """The most branches that they may add."""


class Proposer(Protocol):
    def useful_requests(self) -> int:
        """How many requests are worth having in one pass."""
        ...

    def join(self, job: Job) -> None: ...

    def leave(self, job: Job, *, store: bool) -> None:
        """With `store`, its prompt was slow to read, and is worth keeping."""

    def read_prompts(self, lengths: Mapping[Job, int], crowd: int) -> None:
        """The main model is about to read some histories up to these lengths. `crowd` counts all the jobs."""

    def propose(self, jobs: Sequence[Job], load: Load) -> list[Proposal]:
        """One for each of the jobs that are writing."""
        ...

    def observe(self, rows: Sequence[Logits], width: int, seconds: float, *, had_prompts: bool) -> None:
        """The main model has made a pass. `rows` has the logits for each of the last proposals."""
