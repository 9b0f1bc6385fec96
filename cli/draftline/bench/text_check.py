"""Checks that drafts leave an answer's tokens alone, and times a step of the draft model on the way."""

import time
from dataclasses import dataclass
from typing import Any

from draftline.engine.engine import Engine
from draftline.engine.reply import Reply
from draftline.reporting import Reporter

_PROMPT = "Why is the sky blue?"
_OF_MODEL = "4 from the draft model"
_MOST_TOKENS, _FEWEST_TOKENS, _PLAIN_SECONDS = 48, 4, 15
_NEAR_TIE = 0.5
"""Rounding activations or a cache to 8 bits can move a log-probability by this much."""


@dataclass(frozen=True)
class Comparison:
    drafts: str
    drafted: int
    accepted: int
    tokens_per_second: float | None
    differs_at: int | None
    """The first token that is not plain decoding's."""
    gap: float | None
    """By how much that token's log-probability was lower in plain decoding, if it was among the likeliest."""

    def verdict(self, *, repeatable: bool) -> str:
        if self.differs_at is None:
            return "the same"
        is_tie = not repeatable and self.gap is not None and self.gap < _NEAR_TIE
        gap = "" if self.gap is None else f", by {self.gap:.2f} in log-probability"
        return f"{'a near-tie flipped' if is_tie else 'DIFFERENT'} at token {self.differs_at + 1}{gap}"


@dataclass(frozen=True)
class TextCheck:
    tokens: int
    repeatable: bool
    """Whether draftline promises the same text here. If not, a near-tie can flip."""
    comparisons: list[Comparison]
    draft_step: float | None
    """The seconds for each drafted token, with all of the loop's own work."""


def check_text(engine: Engine, reporter: Reporter, *, has_draft: bool) -> TextCheck:
    def ask(**options: Any) -> tuple[Reply, float]:
        """Returns the reply, and the seconds of its writing that the main model's passes did not take."""
        handle = engine.submit(_PROMPT, temperature=0, **options)
        reply = handle.result()
        return reply, reply.decode_seconds - sum(one.seconds for one in handle.output.tally.passes[1:])

    ways: dict[str, dict[str, Any]] = {"auto": {"strategy": "auto"}}
    if has_draft:
        ways[_OF_MODEL] = {"strategy": "fixed", "draft_max": 4, "drafters": ["model"]}
    # A draft of random weights is never right, and these, from auto's answer, nearly always are.
    ways["7 from the earlier answer"] = {"strategy": "fixed", "draft_max": 7, "drafters": ["repeats"]}
    with reporter.progress("Checking that the text is the same") as advance:
        ask(max_tokens=2, share_drafts=False, **ways.get(_OF_MODEL, ways["auto"]))  # It pages weights in.
        began = time.monotonic()
        ask(max_tokens=1, strategy="off", share_drafts=False)
        tokens = min(max(int(_PLAIN_SECONDS / (time.monotonic() - began)), _FEWEST_TOKENS), _MOST_TOKENS)
        plain, _ = ask(max_tokens=tokens, strategy="off", logprobs=10)
        comparisons, step = [_compare("none", plain, plain)], None
        for done, (name, options) in enumerate(ways.items(), 1):
            advance(done, len(ways) + 1)
            reply, outside = ask(max_tokens=tokens, **options)
            comparisons.append(_compare(name, reply, plain))
            if name == _OF_MODEL and reply.drafted:
                step = outside / reply.drafted
    return TextCheck(plain.generated_tokens, plain.repeatable, comparisons, step)


def _compare(name: str, reply: Reply, plain: Reply) -> Comparison:
    pairs = enumerate(zip(reply.tokens, plain.tokens, strict=False))
    at, gap = next((at for at, (own, expected) in pairs if own != expected), None), None
    if at is not None and plain.logprobs:
        there = plain.logprobs[at]
        gaps = (
            there["logprob"] - rival["logprob"] for rival in there["top"] if rival["id"] == reply.tokens[at]
        )
        gap = next(gaps, None)
    return Comparison(name, reply.drafted, reply.accepted, reply.tokens_per_second, at, gap)
