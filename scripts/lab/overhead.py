"""`scripts/bench overhead`: the time our Python takes in a round, with instant fake models."""

import json
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

import numpy as np
import typer

from draftline.commands.options import with_options
from draftline.commands.terminal.table import print_table
from draftline.decoding.kv_cache import KvCache
from draftline.decoding.model import MAX_WIDTH, Logits, Read
from draftline.decoding.scheduler import Scheduler
from draftline.drafting.drafters.draft_model import DraftModel
from draftline.drafting.planner import Planner
from draftline.drafting.planner_state import Priors
from draftline.engine.output import ModelFacts, Output
from draftline.settings.resolve import resolve
from draftline.settings.schema import OPTIONS, Settings
from draftline.text.detokenizer import Detokenizer

_TOKENS, _CONTEXTS = 400, (100, 8000)
_PATTERNS = 512

# The seconds that the planner is told a pass costs: for its first token, and for each further one.
_MACHINES = {"CPU": (0.05, 0.003), "GPU": (0.02, 0.0001), "disk": (2.0, 0.0)}
_DRAFT_SHARE = 0.1


class _Instant:
    """Implements `decoding.model.Model`, for one slot.

    A row of logits depends on its token, and on how far that is from the prompt's end, which is token 0.
    """

    context_size = cells = 2**16
    most_slots, chunk_size, can_branch, spare_leaves = 1, 128, True, MAX_WIDTH - 1
    most_busy, longest_shared_draft, was_cold = 1, MAX_WIDTH, False

    def __init__(self, patterns: Logits, cost: tuple[float, float]) -> None:
        self.vocab_size = patterns.shape[1]
        self.rows, self.pretended, self.real = 0, 0.0, 0.0
        self._patterns, self._cost = patterns, cost
        self._positions: list[int] = []
        self._buffer = np.ones((MAX_WIDTH, self.vocab_size), np.float32)

    def extend(self, reads: Sequence[Read]) -> Logits:
        began, (read,) = time.thread_time(), reads
        for token, parent in zip(read.tokens, read.parents, strict=True):
            self._positions.append(self._positions[parent] + 1 if token and parent >= 0 else 0)
        for row in range(read.outputs):
            at = row - read.outputs
            self._buffer[row] = self._patterns[(read.tokens[at] * 31 + self._positions[at]) % _PATTERNS]
        self.rows += read.outputs
        self.pretended += self._cost[0] + self._cost[1] * (len(read.tokens) - 1)
        self.real += time.thread_time() - began
        return self._buffer[: read.outputs]

    def truncate(self, slot: int, length: int, path: Sequence[int] = ()) -> int:
        self._positions[length:] = [self._positions[cell] for cell in path]
        return len(self._positions)

    def open_slot(self) -> int:
        return 0

    def rest(self, slot: int) -> None:
        pass

    def close_slot(self, slot: int) -> None:
        self._positions = []

    def usable(self, slot: int, length: int) -> int:
        return length

    def share(self, source: int, target: int, length: int) -> None:
        raise ValueError("there is only one slot")

    def save(self, slot: int, start: int, end: int) -> bytes | None:
        return None

    def restore(self, slot: int, end: int, state: bytes) -> bool:
        return False


@with_options([name for name, option in OPTIONS.items() if option.panel == "Sampling"] + ["json"])
def overhead(
    profile: str | None,
    flags: dict[str, object],
    vocabulary: Annotated[int, typer.Option(min=1000, max=300_000, help="Logits in a row.")] = 128_256,
) -> None:
    """Time the loop, the planner and the sampler alone, at the widths that three kinds of machine get.

    It counts the thread's CPU time from the first token to the last.
    """
    settings = resolve(profile, flags)
    settings = replace(settings, max_tokens=settings.max_tokens or _TOKENS, seed=settings.seed or 0)
    main, draft = agreeing_logits(vocabulary)
    ways = {"plain": (_MACHINES["CPU"], replace(settings, strategy="off"))}
    ways |= {name: (cost, settings) for name, cost in _MACHINES.items()}
    results = {
        name: {context: _measure(main, draft, *way, context) for context in _CONTEXTS}
        for name, way in ways.items()
    }
    if settings.json:
        print(json.dumps(results))
    else:
        rows = [
            [name, f"{context:,}", *(f"{value:.3g}" for value in own.values())]
            for name, by_context in results.items()
            for context, own in by_context.items()
        ]
        print_table(["planned for", "context", "rows a round", "draft's rows", "ms a round"], rows)


def agreeing_logits(vocabulary: int) -> tuple[Logits, Logits]:
    """Returns rows for a main and a draft model that agree about as often as a real pair."""
    rng = np.random.default_rng(0)
    main = rng.standard_normal((_PATTERNS, vocabulary), np.float32)
    draft = main.copy()
    for row in range(_PATTERNS):
        likely, logits = 3 + rng.choice(vocabulary - 3, 60, replace=False), 6 + rng.exponential(2, 60)
        main[row, likely], draft[row, likely] = logits, logits + rng.standard_normal(60)
    return main, draft


def _measure(
    main: Logits, draft: Logits, cost: tuple[float, float], settings: Settings, context: int
) -> dict[str, float]:
    models = (
        _Instant(main, cost),
        _Instant(draft, (min(cost[0], 0.05) * _DRAFT_SHARE, cost[1] * _DRAFT_SHARE)),
    )

    def clock() -> float:
        return sum(one.pretended for one in models)

    planner = Planner(models[0], clock)
    planner.sources[DraftModel.name] = DraftModel(KvCache(models[1]), models[0].vocab_size)
    planner.start_from(Priors())
    scheduler = Scheduler(KvCache(models[0]), planner, clock)
    facts = ModelFacts(models[0].context_size, (), lambda _: b"word ", (), False, lambda: True)
    answer = Output(
        [at % models[0].vocab_size for at in reversed(range(context))], settings, facts, Detokenizer()
    )
    scheduler.submit(answer.job)
    while not answer.tally.passes and scheduler.has_work:
        scheduler.step()
    began = time.thread_time() - sum(one.real for one in models)
    while scheduler.has_work:
        scheduler.step()
    if isinstance(answer.outcome, BaseException):
        raise answer.outcome
    seconds = time.thread_time() - began - sum(one.real for one in models)
    rounds = max(len(answer.tally.passes) - 1, 1)
    return {
        "rows_per_round": (models[0].rows - 1) / rounds,
        "draft_rows_per_round": models[1].rows / rounds,
        "milliseconds_per_round": 1e3 * seconds / rounds,
    }
