"""A running request. It turns the scheduler's tokens into text, and finally into a `Reply`."""

from collections import deque
from collections.abc import Callable, Container, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from draftline.decoding.constraint import Constraint
from draftline.decoding.job import Job, Tally, Token
from draftline.engine.doorbell import Doorbell
from draftline.engine.reply import FinishReason, Reply
from draftline.errors import RunError
from draftline.settings.schema import Settings
from draftline.text.detokenizer import Detokenizer, Piece
from draftline.text.reasoning import mark_of

if TYPE_CHECKING:
    from draftline.structured.tool_calls.reading import CallPiece, CallReader

_MOST_UNREAD = 64
"""A job pauses when this many pieces are unread, so a stream that nobody reads costs nothing more."""


class ModelFacts(NamedTuple):
    """What an `Answer` needs to know about the main model."""

    context_size: int
    end_tokens: Container[int]
    piece: Callable[[int], bytes]
    marked: Container[int]
    """The control tokens that are passed on to the detokenizer, as marks."""
    kernels: bool
    width_matters: Callable[[], bool]
    """Returns whether the logits may have depended on a pass's width. It is called when the answer ends."""


class Answer:
    """Implements `decoding.job.Listener`. The scheduler's thread writes it, and any other may read it."""

    def __init__(
        self,
        prompt: Sequence[int],
        settings: Settings,
        model: ModelFacts,
        detokenizer: Detokenizer,
        constraint: Constraint | None = None,
        calls: "CallReader | None" = None,
    ) -> None:
        self.tally = Tally()
        self.job = Job(
            prompt,
            settings,
            self,
            context_size=model.context_size,
            end_tokens=model.end_tokens,
            tally=self.tally,
            constraint=constraint,
        )
        self.unread: deque[Piece | CallPiece] = deque()
        self.waits_for_reader = True
        self.is_followed = True
        """Whether anybody reads the answer while it is being written."""
        self.has_ended = False
        self.changed = Doorbell()
        self.notify: Callable[[], None] = self.changed.ring
        """Called at the end, and after each token if `is_followed`."""
        self.thinking_tokens = 0
        self.piece = model.piece
        self._model = model
        self._detokenizer, self._calls = detokenizer, calls
        self._tokens: list[Token] = []
        self._pieces: list[Piece] = []
        self._outcome: Reply | BaseException = RunError("This request was cancelled before its end.")

    @property
    def is_behind(self) -> bool:
        return self.waits_for_reader and len(self.unread) >= _MOST_UNREAD

    def take(self, token: Token) -> bool:
        self._tokens.append(token)
        if token.id not in self._model.end_tokens:
            piece = mark_of(token.id) if token.id in self._model.marked else self._model.piece(token.id)
            calls, source = self._calls, token.source
            self._add(calls.push(token.id, piece, source) if calls else self._detokenizer.push(piece, source))
            self.thinking_tokens += self._detokenizer.is_thinking
        if self.is_followed:
            self.notify()
        return not self._detokenizer.stopped

    def end(self, error: BaseException | None) -> None:
        if self.has_ended:
            return
        if error:
            self._outcome = error
        elif not self.job.cancelled:
            self._add([*(self._calls.finish() if self._calls else ()), *self._detokenizer.finish()])
            self._outcome = self._reply()
        self.has_ended = True
        self.notify()

    def result(self) -> Reply:
        """Waits until the answer ends, then returns its reply or raises its error."""
        while not self.has_ended:
            self.changed.wait()
        if isinstance(self._outcome, BaseException):
            raise self._outcome
        return self._outcome

    @property
    def stop_string(self) -> str | None:
        """The stop string that ended the answer, if one did."""
        return self._detokenizer.stopped or None

    def _add(self, pieces: "Sequence[Piece | CallPiece]") -> None:
        self._pieces += (piece for piece in pieces if isinstance(piece, Piece))
        self.unread += pieces

    def _reply(self) -> Reply:
        job, tally, settings = self.job, self.tally, self.job.settings
        reason: FinishReason = "length" if len(self._tokens) == settings.max_tokens else "context"
        if self._detokenizer.stopped or self._tokens[-1].id in job.end_tokens:
            reason = "stop"
        return Reply(
            text="".join(one.text for one in self._pieces if not one.thinking),
            thinking="".join(one.text for one in self._pieces if one.thinking),
            tokens=[token.id for token in self._tokens],
            finish_reason=reason,
            seed=job.sampler.seed,
            strategy=settings.strategy,
            accept=settings.accept,
            kernels=self._model.kernels,
            repeatable=settings.accept == "exact" and not self._model.width_matters(),
            prompt_tokens=job.prompt_length,
            cached_tokens=max(job.prompt_length - tally.read, 0),
            rounds=len(tally.passes) - 1,
            drafted=tally.drafted.total(),
            accepted=tally.accepted.total(),
            drafters={
                name: {"drafted": count, "accepted": tally.accepted[name]}
                for name, count in sorted(tally.drafted.items())
            },
            prompt_seconds=tally.first_token - tally.started,
            decode_seconds=tally.last_token - tally.first_token,
            logprobs=None if settings.logprobs is None else self.logprobs(),
            tool_calls=self._calls.calls if self._calls else [],
        )

    def logprobs(self, start: int = 0) -> list[dict[str, Any]]:
        """Returns the log-probabilities of the tokens generated so far, from index `start` on."""

        def entry(token: int, logprob: float) -> dict[str, Any]:
            return {
                "token": self._model.piece(token).decode(errors="replace"),
                "id": token,
                "logprob": logprob,
            }

        return [
            entry(token, found.own) | {"top": [entry(*rival) for rival in found.top]}
            for token, _, found in self._tokens[start:]
            if found
        ]
