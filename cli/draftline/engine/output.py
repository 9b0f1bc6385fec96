"""A request's output so far: it turns the scheduler's tokens into text, and finally into a `Reply`."""

from collections.abc import Callable, Container, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from draftline.decoding.constraint import Constraint
from draftline.decoding.job import Job, Tally, Token
from draftline.engine.reply import DraftStatus, FinishReason, Reply
from draftline.settings.schema import Settings
from draftline.text.detokenizer import Detokenizer, Span
from draftline.text.reasoning import mark_of

if TYPE_CHECKING:
    from draftline.structured.tool_calls.reading import CallPiece, CallReader


class ModelFacts(NamedTuple):
    """What an `Output` needs to know about the main model."""

    context_size: int
    end_tokens: Container[int]
    piece: Callable[[int], bytes]
    marked: Container[int]
    """The control tokens that are passed on to the detokenizer, as marks."""
    kernels: bool
    width_matters: Callable[[], bool]
    """Returns whether the logits may have depended on a pass's width. It is called when the answer ends."""


class Output:
    """Implements `decoding.job.Listener`. The engine loop writes it, and any thread may read it."""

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
        self.tokens: list[Token] = []
        self.parts: list[Span | CallPiece] = []
        self.taken = 0
        """How many of the `parts` the reader has taken."""
        self.most_unread: int | None = None
        """If it is set, the job pauses while this many parts are unread."""
        self.has_ended = False
        self.outcome: Reply | BaseException | None = None
        """It stays None if the job is cancelled."""
        self.watchers: dict[Callable[[], object], bool] = {}
        """Whom to call at the end, and whether also after each new part."""
        self.thinking_tokens = 0
        self.piece = model.piece
        self._model = model
        self._detokenizer, self._calls = detokenizer, calls

    @property
    def is_behind(self) -> bool:
        return self.most_unread is not None and len(self.parts) - self.taken >= self.most_unread

    def take(self, token: Token) -> bool:
        at, before = len(self.tokens), len(self.parts)
        self.tokens.append(token)
        if token.id not in self._model.end_tokens:
            piece = mark_of(token.id) if token.id in self._model.marked else self._model.piece(token.id)
            self.parts += (self._calls or self._detokenizer).push(piece, at)
            self.thinking_tokens += self._detokenizer.is_thinking
        if len(self.parts) > before:
            self.notify_readers()
        return not self._detokenizer.stopped

    def end(self, error: BaseException | None) -> None:
        if self.has_ended:
            return
        if error:
            self.outcome = error
        elif not self.job.cancelled:
            self.parts += [*(self._calls.finish() if self._calls else ()), *self._detokenizer.finish()]
            self.outcome = self._reply()
        self.has_ended = True
        watchers, self.watchers = self.watchers, {}
        for callback in watchers.copy():
            callback()

    def notify_readers(self) -> None:
        for callback, wants_parts in self.watchers.copy().items():
            if wants_parts:
                callback()

    @property
    def stop_string(self) -> str | None:
        """The stop string that ended the answer, if one did."""
        return self._detokenizer.stopped or None

    def _reply(self) -> Reply:
        job, tally, settings = self.job, self.tally, self.job.settings
        reason: FinishReason = "length" if len(self.tokens) == settings.max_tokens else "context"
        if self._detokenizer.stopped or self.tokens[-1].id in job.end_tokens:
            reason = "stop"
        spans = [part for part in self.parts if isinstance(part, Span)]
        status, why = self._draft_status()
        return Reply(
            text="".join(one.text for one in spans if not one.thinking),
            thinking="".join(one.text for one in spans if one.thinking),
            tokens=[token.id for token in self.tokens],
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
            draft_status=status,
            draft_reason=why,
            logprobs=None if settings.logprobs is None else self.logprobs(),
            tool_calls=self._calls.calls if self._calls else [],
        )

    def _draft_status(self) -> tuple[DraftStatus, str]:
        tally, settings = self.tally, self.job.settings
        if not settings.drafts_with("model"):
            return "none", "--strategy or --drafters rules the draft model out."
        if tally.draft_failure:
            return "failed", tally.draft_failure
        if not tally.has_draft:
            is_replaced = settings.draft and self.job.prediction.tokens
            return "none", "The prediction drafts instead." if is_replaced else "No draft model is loaded."
        if len(tally.passes) == 1:
            return "paused", "The answer had 1 token, which comes with the prompt."
        if 2 * tally.undrafted >= len(tally.passes):
            return "paused", f"{tally.why_undrafted[0].upper()}{tally.why_undrafted[1:]}."
        return "used", ""

    def logprobs(self, start: int = 0, end: int | None = None) -> list[dict[str, Any]]:
        """Returns the log-probabilities of the tokens generated so far, or of a slice of them."""

        def entry(token: int, logprob: float) -> dict[str, Any]:
            return {
                "token": self._model.piece(token).decode(errors="replace"),
                "id": token,
                "logprob": logprob,
            }

        return [
            entry(token, found.own) | {"top": [entry(*rival) for rival in found.top]}
            for token, _, found in self.tokens[start:end]
            if found
        ]
