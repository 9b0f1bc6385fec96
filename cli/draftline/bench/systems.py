"""The things that a benchmark compares."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from draftline.engine import Engine


@dataclass(frozen=True)
class Sample:
    """One system's run of one prompt, timed as `Reply` defines it."""

    tokens: list[int]
    prompt_tokens: int
    prompt_seconds: float
    decode_seconds: float


class System(Protocol):
    @property
    def name(self) -> str: ...

    def run(self, prompt: str) -> Sample:
        """Answer from empty caches."""
        ...

    def peak_memory(self) -> int | None: ...


@dataclass(frozen=True)
class Ours:
    engine: Engine
    strategy: str
    seed: int

    @property
    def name(self) -> str:
        return f"draftline {self.strategy}"

    def run(self, prompt: str) -> Sample:
        self.engine.reset()
        reply = self.engine.generate(prompt, strategy=self.strategy, seed=self.seed)
        return Sample(reply.tokens, reply.prompt_tokens, reply.prompt_seconds, reply.decode_seconds)

    def peak_memory(self) -> int | None:
        return peak_memory_of("self")


def peak_memory_of(process: int | str) -> int | None:
    """The most bytes that a process has had resident, mapped weights included. Linux only."""
    try:
        found = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{process}/status").read_text())
    except OSError:
        return None
    return int(found[1]) * 1024 if found else None
