"""What a request gives its caller: pieces of text as it runs, and a `Reply` at its end."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal, NamedTuple

FinishReason = Literal["stop", "length", "context"]
DraftStatus = Literal["used", "paused", "none", "failed"]


class Piece(NamedTuple):
    """Some text of a reply."""

    text: str
    source: str | None
    """The drafter that proposed it, if one did."""
    thinking: bool = False


@dataclass(frozen=True, kw_only=True)
class Reply:
    """One finished answer. Its fields are those of `run --json`."""

    text: str
    thinking: str
    tokens: list[int]
    finish_reason: FinishReason
    seed: int
    strategy: str
    accept: str
    kernels: bool
    repeatable: bool = False
    """True only if the tokens cannot depend on drafts, other requests, caches or the number of threads."""
    prompt_tokens: int
    cached_tokens: int
    rounds: int
    drafted: int
    accepted: int
    drafters: dict[str, dict[str, int]]
    """Each drafter's share of `drafted` and `accepted`."""
    prompt_seconds: float
    decode_seconds: float
    draft_status: DraftStatus = "none"
    """What became of the draft model. It is `paused` if `auto` left it unused in most rounds."""
    draft_reason: str = ""
    """A sentence that explains `draft_status`. It is empty if that is `used`."""
    logprobs: list[dict[str, Any]] | None = None
    """If they were requested, a dict with `token`, `id`, `logprob` and `top` for each of `tokens`."""
    tool_calls: list[dict[str, Any]] = field(default_factory=list)
    """The calls, in OpenAI's format. If a limit cut the reply short, the last one may be incomplete."""

    @property
    def generated_tokens(self) -> int:
        return len(self.tokens)

    @property
    def tokens_per_second(self) -> float:
        """Excludes the first token, which comes with the prompt. It is 0 if there was no other."""
        return (self.generated_tokens - 1) / self.decode_seconds if self.decode_seconds else 0.0

    @property
    def changed(self) -> bool:
        """Whether drafts were let through that the main model might not have written."""
        return self.accept == "lenient" and self.strategy != "off"

    def to_dict(self) -> dict[str, Any]:
        derived = ("generated_tokens", "tokens_per_second", "changed")
        fields = {name: value for name, value in asdict(self).items() if value is not None}
        return fields | {name: getattr(self, name) for name in derived}
