"""`scripts/bench overhead`: the time our Python takes for each scored row, on models that take none."""

import json
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

import numpy as np
import typer

from draftline.commands.options import with_options
from draftline.drafting import Drafting
from draftline.settings.resolve import resolve
from draftline.settings.schema import OPTIONS, Settings
from draftline.speculation.model import MAX_WIDTH, CachedModel, Logits
from draftline.stream import Stream
from draftline.terminal.table import print_table

_TOKENS, _PROMPT = 400, list(range(100))
_PATTERNS = 512

# What the planner is told that a pass costs: its first token, and each further one.
_MACHINES = {"CPU": (0.05, 0.003), "GPU": (0.02, 0.0001), "disk": (2.0, 0.0)}
_DRAFT_SHARE = 0.1


class _Instant:
    """Implements `speculation.model.Model`. A row of logits depends on its token and its position."""

    def __init__(self, patterns: Logits, cost: tuple[float, float]) -> None:
        self.context_size, self.vocab_size, self.can_branch = 2**16, patterns.shape[1], True
        self.rows, self.pretended, self.real = 0, 0.0, 0.0
        self._patterns, self._cost = patterns, cost
        self._positions: list[int] = []
        self._buffer = np.ones((MAX_WIDTH, self.vocab_size), np.float32)

    def extend(
        self, tokens: Sequence[int], start: int, outputs: int, parents: Sequence[int] | None = None
    ) -> Logits:
        began = time.perf_counter()
        for parent in parents or ():
            self._positions.append(self._positions[parent] + 1 if parent >= 0 else 0)
        for row in range(outputs):
            at = row - outputs
            self._buffer[row] = self._patterns[(tokens[at] * 31 + self._positions[at]) % _PATTERNS]
        self.rows += outputs
        self.pretended += self._cost[0] + self._cost[1] * (len(tokens) - 1)
        self.real += time.perf_counter() - began
        return self._buffer[:outputs]

    def truncate(self, length: int, path: Sequence[int] = ()) -> int:
        self._positions = list(range(length + len(path)))
        return len(self._positions)


@with_options([name for name, option in OPTIONS.items() if option.panel == "Sampling"] + ["json"])
def overhead(
    profile: str | None,
    flags: dict[str, object],
    vocabulary: Annotated[int, typer.Option(min=1000, max=300_000, help="Logits in a row.")] = 128_256,
) -> None:
    """Time the loop, the planner and the sampler alone, at the widths that three kinds of machine get."""
    settings = resolve(profile, flags)
    settings = replace(settings, max_tokens=settings.max_tokens or _TOKENS, seed=settings.seed or 0)
    rng = np.random.default_rng(0)
    main = rng.standard_normal((_PATTERNS, vocabulary), np.float32)
    draft = main.copy()
    for row in range(_PATTERNS):  # The two agree about as often as a real pair.
        likely, logits = rng.choice(vocabulary, 60, replace=False), 6 + rng.exponential(2, 60)
        main[row, likely], draft[row, likely] = logits, logits + rng.standard_normal(60)

    results = {"plain": _measure(main, draft, _MACHINES["CPU"], replace(settings, strategy="off"))}
    results |= {name: _measure(main, draft, cost, settings) for name, cost in _MACHINES.items()}
    if settings.json:
        print(json.dumps(results))
    else:
        rows = [[name, *(f"{value:.3g}" for value in own.values())] for name, own in results.items()]
        print_table(["planned for", "rows a pass", "draft's rows a pass", "ms a row"], rows)


def _measure(main: Logits, draft: Logits, cost: tuple[float, float], settings: Settings) -> dict[str, float]:
    models = (
        _Instant(main, cost),
        _Instant(draft, (min(cost[0], 0.05) * _DRAFT_SHARE, cost[1] * _DRAFT_SHARE)),
    )
    drafting = Drafting(
        CachedModel(models[0]), (), CachedModel(models[1]), lambda: sum(one.pretended for one in models)
    )
    began = time.perf_counter()
    stream = Stream(drafting.loop(settings), _PROMPT, settings, piece=lambda _: b"word ", kernels=False)
    list(stream)
    seconds = time.perf_counter() - began - sum(one.real for one in models)
    return {
        "rows_per_pass": models[0].rows / len(stream.tally.passes),
        "draft_rows_per_pass": models[1].rows / len(stream.tally.passes),
        "milliseconds_per_row": 1e3 * seconds / sum(one.rows for one in models),
    }
