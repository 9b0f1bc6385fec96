"""Defines the systems that a benchmark compares, and lines up draftline's own ways of drafting."""

import re
import resource
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from draftline.decoding.job import Pass
from draftline.engine.engine import Engine
from draftline.settings.schema import DRAFTERS, Settings

PLAIN, AUTO = "plain", "auto"

Options = Mapping[str, object]

_NO_DRAFT_LIMITS: Options = {"draft_max": None, "draft_min": 0, "draft_p_min": 0.0}


@dataclass(frozen=True)
class Sample:
    """One system's run of one prompt, timed as `Reply` defines it."""

    text: str
    generated_tokens: int
    prompt_tokens: int
    prompt_seconds: float
    decode_seconds: float
    tokens: Sequence[int] = ()
    """Some peers do not report tokens, and no peer reports the fields below."""
    passes: Sequence[Pass] = ()
    drafters: Mapping[str, Mapping[str, int]] = field(default_factory=dict)


class System(Protocol):
    @property
    def name(self) -> str: ...

    def run(self, prompt: str, max_tokens: int) -> Sample:
        """Answer from empty caches, with nothing learnt."""
        ...

    def peak_memory(self) -> int | None: ...


@dataclass(frozen=True)
class Ours:
    name: str
    engine: Engine
    options: Options

    def run(self, prompt: str, max_tokens: int) -> Sample:
        self.engine.reset()
        handle = self.engine.submit(prompt, max_tokens=max_tokens, **self.options)
        text, reply, passes = "".join(handle), handle.result(), handle.output.tally.passes[1:]
        times = reply.prompt_tokens, reply.prompt_seconds, reply.decode_seconds
        return Sample(text, reply.generated_tokens, *times, reply.tokens, passes, reply.drafters)

    def peak_memory(self) -> int | None:
        return peak_memory_of("self")


def line_up(settings: Settings, lengths: Sequence[int]) -> dict[str, Options]:
    """Returns the options of each drafting strategy to compare, by name. Plain decoding is the first."""
    ways: dict[str, Options] = {PLAIN: {**_NO_DRAFT_LIMITS, "strategy": "off"}}
    if settings.draft and "model" in (settings.drafters or DRAFTERS):
        ways["article"] = {**_NO_DRAFT_LIMITS, "strategy": "fixed", "draft_max": 16, "draft_p_min": 0.9}
    if {*settings.drafters} != {"phrases"}:  # The phrase pool alone makes no chain of a fixed length.
        ways |= {f"fixed {n}": {**_NO_DRAFT_LIMITS, "strategy": "fixed", "draft_max": n} for n in lengths}
    ways[AUTO] = {**_NO_DRAFT_LIMITS, "strategy": "auto"}
    given = {name: getattr(settings, name) for name in ways[AUTO]}
    return ways if given in ways.values() or settings.strategy == "off" else ways | {"as set": given}


def peak_memory_of(process: int | str) -> int | None:
    """Returns a process's peak resident bytes, mapped weights included. A Mac tells only our own."""
    if sys.platform == "darwin":
        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss if process == "self" else None
    try:
        found = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{process}/status").read_text())
    except OSError:
        return None
    return int(found[1]) * 1024 if found else None
