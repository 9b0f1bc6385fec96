"""Run systems interleaved, prompt by prompt, so that a drifting machine slows them all alike."""

from collections.abc import Sequence

from draftline.bench.systems import Sample, System
from draftline.reporting import Advance

USUAL_TOKENS = 96

_FEWEST_TOKENS, _BUDGET_SECONDS = 16, 300
# This prompt shares no phrases with later ones, so a peer can learn nothing useful from it.
_WARM_UP, _WARM_UP_TOKENS = "Count to ten.", 6


def warm_up(systems: Sequence[System]) -> list[Sample]:
    """An untimed first turn pages the weights in."""
    return [system.run(_WARM_UP, _WARM_UP_TOKENS) for system in systems]


def affordable_tokens(warm_ups: Sequence[Sample], prompts: int) -> int:
    """Returns the answer length, in tokens, at which a run should take a few minutes."""
    seconds = (
        sum(sample.decode_seconds / max(sample.generated_tokens - 1, 1) for sample in warm_ups) * prompts
    )
    return max(int(min(USUAL_TOKENS, _BUDGET_SECONDS / max(seconds, 1e-9))), _FEWEST_TOKENS)


def interleave(
    systems: Sequence[System], prompts: Sequence[str], max_tokens: int, advance: Advance
) -> list[list[Sample]]:
    """Returns a list for each system, with one sample for each prompt."""
    samples: list[list[Sample]] = [[] for _ in systems]
    for turn, prompt in enumerate(prompts):
        for step in range(len(systems)):
            advance(turn * len(systems) + step, len(prompts) * len(systems))
            index = (turn + step) % len(systems)  # The systems take turns to go first.
            samples[index].append(systems[index].run(prompt, max_tokens))
    return samples
