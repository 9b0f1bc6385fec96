"""Counts the server's tokens, seconds and responses, and prints them in Prometheus's text format."""

from collections import Counter
from collections.abc import Iterator, Mapping

from draftline.engine.output import Output

_COUNTERS = {
    "prompt_tokens": "Tokens of prompts that the main model has read.",
    "cached_tokens": "Tokens of prompts that came from a cache.",
    "generated_tokens": "Tokens written.",
    "drafted_tokens": "Draft tokens that were checked.",
    "accepted_tokens": "Draft tokens that were kept.",
    "prompt_seconds": "Seconds to the first token, summed over the answers.",
    "decode_seconds": "Seconds from the first token to the last, summed over the answers.",
    "cancelled_answers": "Answers that were stopped before their end.",
}


class Metrics:
    def __init__(self) -> None:
        self.responses: Counter[tuple[str, int]] = Counter()
        """By route and status."""
        self._totals = dict.fromkeys(_COUNTERS, 0.0)

    def record(self, output: Output) -> None:
        """Counts an answer that has ended, for whatever reason."""
        job, tally = output.job, output.tally
        has_begun = bool(tally.passes)
        amounts = {
            "prompt_tokens": tally.read,
            "cached_tokens": max(job.prompt_length - tally.read, 0) * has_begun,
            "generated_tokens": len(job.history) - job.prompt_length,
            "drafted_tokens": tally.drafted.total(),
            "accepted_tokens": tally.accepted.total(),
            "prompt_seconds": (tally.first_token - tally.started) * has_begun,
            "decode_seconds": tally.last_token - tally.first_token,
            "cancelled_answers": job.cancelled,
        }
        for name, amount in amounts.items():
            self._totals[name] += amount

    def text(self, running: int, waiting: int) -> str:
        lines: list[str] = []
        for name, about in _COUNTERS.items():
            lines += _family(f"{name}_total", about, {"": self._totals[name]})
        by_route = {f'{{route="{route}",status="{code}"}}': n for (route, code), n in self.responses.items()}
        lines += _family("responses_total", "HTTP responses.", by_route)
        lines += _family("answers_running", "Answers that share the passes now.", {"": running})
        lines += _family("answers_waiting", "Answers that wait for their turn.", {"": waiting})
        return "\n".join(lines) + "\n"


def _family(name: str, about: str, by_labels: Mapping[str, float]) -> Iterator[str]:
    yield f"# HELP draftline_{name} {about}"
    yield f"# TYPE draftline_{name} {'counter' if name.endswith('_total') else 'gauge'}"
    yield from (f"draftline_{name}{labels} {value:.15g}" for labels, value in sorted(by_labels.items()))
