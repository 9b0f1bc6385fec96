"""The state of one request, from when it is queued until it ends."""

from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass, field
from itertools import repeat
from typing import NamedTuple, Protocol

import numpy as np

from draftline.decoding.acceptance import RULES, Row
from draftline.decoding.constraint import Constraint
from draftline.decoding.logprobs import LogProbabilities, log_probabilities
from draftline.decoding.model import Rows
from draftline.decoding.proposal import Proposal
from draftline.decoding.sampler import Sampler
from draftline.settings.schema import DEFAULT_LENIENCE, Settings


class Token(NamedTuple):
    id: int
    source: str | None
    """The drafter that guessed it, if one did."""
    logprobs: LogProbabilities | None = None


@dataclass
class Pass:
    """One pass of the main model. Its width and its seconds include the other requests in it."""

    width: int
    seconds: float
    depth: int
    accepted: int = 0


@dataclass
class Tally:
    """One request's counts and times. The times come from the scheduler's clock."""

    read: int = 0
    """Tokens of the prompt that went through the main model for this request."""
    unread: int | None = None
    """Tokens of the prompt that are still to be read. It is None until the request is admitted."""
    differs_at: int | None = None
    """Where the prompt leaves the cached text that is most like it. None if there is none, or it goes on."""
    passes: list[Pass] = field(default_factory=list)
    """The passes that gave it tokens, starting with the one that read the end of the prompt."""
    drafted: Counter[str] = field(default_factory=Counter)
    accepted: Counter[str] = field(default_factory=Counter)
    has_draft: bool = False
    """Whether a draft model is among its drafters."""
    draft_failure: str = ""
    """Why the draft model was dropped, if it was."""
    undrafted: int = 0
    why_undrafted: str = ""
    """The rounds in which `auto` left the draft model unused, and the reason for the last of them."""
    started: float = 0.0
    first_token: float = 0.0
    last_token: float = 0.0


class PredictedText:
    """Tokens that an answer is expected to resemble. Indexing them is too slow for the engine loop."""

    def __init__(self, tokens: Sequence[int] = ()) -> None:
        self.tokens = tokens
        self.ends: dict[tuple[int, ...], list[int]] = {}
        """For each token, and each run of three, the indexes just after it."""
        for end in range(1, len(tokens) + 1):
            for length in (1, 3) if end >= 3 else (1,):
                self.ends.setdefault(tuple(tokens[end - length : end]), []).append(end)


class Listener(Protocol):
    """Where a job's tokens go. The engine loop calls it."""

    has_ended: bool

    @property
    def is_behind(self) -> bool:
        """Whether the reader has fallen so far behind that the job should pause."""
        ...

    def take(self, token: Token) -> bool:
        """Receives the next token, and returns whether the answer should go on."""
        ...

    def end(self, error: BaseException | None) -> None: ...


class _Nobody:
    """The listener of a job that has ended."""

    has_ended, is_behind = True, False

    def take(self, token: Token) -> bool:
        return False

    def end(self, error: BaseException | None) -> None:
        pass


class Job:
    """`settings` must have a seed, and the prompt must leave room in the context."""

    def __init__(
        self,
        prompt: Sequence[int],
        settings: Settings,
        listener: Listener,
        *,
        context_size: int,
        end_tokens: Container[int],
        tally: Tally,
        constraint: Constraint | None = None,
    ) -> None:
        self.settings, self.listener, self.end_tokens, self.tally = settings, listener, end_tokens, tally
        self.history, self.prompt_length = list(prompt), len(prompt)
        self.end = min(context_size, len(prompt) + (settings.max_tokens or context_size))
        """The length of `history` at which the job must stop."""
        self.sampler = _sampler(settings, constraint)
        self.rule = RULES[settings.accept](
            DEFAULT_LENIENCE if settings.lenience is None else settings.lenience
        )
        self.prediction, self.copies = PredictedText(), PredictedText()
        self.prompt_scores: list[LogProbabilities] | None = None
        """If it is a list, it gets the log-probabilities of the prompt's tokens, from the second one on."""
        self.owner = ""
        """Only jobs of one owner share cached prefixes, or are drafted from each other's text."""
        self.shares_drafts = True
        """If not, it is drafted from no other job, and none from it."""
        self.cancelled = False
        """Any thread may set this."""

    @property
    def depth(self) -> int:
        """The depth of the deepest useful draft, leaving room for the main model's own token after it."""
        return self.end - len(self.history) - 1

    @property
    def reusable(self) -> list[int]:
        """The start of the history that may come from a cache. The other tokens have yet to be scored."""
        return self.history[: len(self.prompt_scores or ()) if self.is_scoring_prompt else -1]

    @property
    def is_scoring_prompt(self) -> bool:
        return self.prompt_scores is not None and len(self.prompt_scores) < self.prompt_length - 1

    def score_prompt(self, rows: Rows, start: int) -> Rows:
        """Takes the rows of the tokens from `start` on. Returns the last token's, if it is among them."""
        assert self.prompt_scores is not None
        following = self.history[start + 1 : start + 1 + len(rows)]
        self.prompt_scores[start:] = map(
            log_probabilities, np.asarray(rows), following, repeat(self.settings.logprobs or 0)
        )
        return rows[len(following) :]

    @property
    def fixed_width(self) -> int:
        """The rows that the job needs in every pass: its own token, and its chain under `fixed`."""
        return 1 + (self.settings.longest_draft if self.settings.strategy == "fixed" else 0)

    def finish(self, error: BaseException | None) -> None:
        """Ends the listener and drops it, so that both are freed without the garbage collector."""
        self.listener.end(error)
        self.listener = _Nobody()

    def commit(self, rows: Rows, proposal: Proposal, this: Pass, now: float) -> bool:
        """Picks tokens from the rows for as long as they were drafted. Returns whether the job goes on."""
        history, tally, sampler, count = self.history, self.tally, self.sampler, self.settings.logprobs
        if not tally.passes:
            tally.first_token = now
        tally.last_token = now
        tally.passes.append(this)
        tally.drafted.update(proposal.sources)
        row: int | None = 0
        while row is not None:
            logits, guesses = rows[row], proposal.children[row]
            token = self.rule(Row(logits, history, guesses, proposal.draws.get(row)), sampler)
            if sampler.constraint:
                sampler.constraint.commit(token)
            history.append(token)
            row = guesses.get(token)
            if source := proposal.sources[row - 1] if row else None:
                tally.accepted[source] += 1
                this.accepted += 1
            logprobs = None if count is None else log_probabilities(logits, token, count)
            wanted = self.listener.take(Token(token, source, logprobs))
            if not wanted or token in self.end_tokens or len(history) == self.end:
                return False
        return True


def _sampler(settings: Settings, constraint: Constraint | None) -> Sampler:
    assert settings.seed is not None
    biases = settings.biases
    return Sampler(
        seed=settings.seed,
        temperature=settings.temperature,
        top_k=settings.top_k,
        top_p=settings.top_p,
        min_p=settings.min_p,
        repeat_penalty=settings.repeat_penalty,
        presence_penalty=settings.presence_penalty,
        frequency_penalty=settings.frequency_penalty,
        biases=(np.array([*biases], np.intp), np.array([*biases.values()], np.float32)) if biases else None,
        constraint=constraint,
    )
