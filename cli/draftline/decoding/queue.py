"""The queue of requests that wait for a place in the batch."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from draftline.decoding.job import Job

_STRETCH = 64
"""Prompts are compared in stretches of this many tokens."""
_MOST_PASSED_OVER = 256


@dataclass
class _Entry:
    job: Job
    prefixes: list[int]
    passed_over: int = 0


class Queue:
    """First come, first served, except that a request goes first while a long prefix of it is in the cache.

    Questions about several documents are then answered document by document, in whatever order they came.
    """

    def __init__(self) -> None:
        self._entries: list[_Entry] = []

    def __iter__(self) -> Iterator[Job]:
        return iter([entry.job for entry in self._entries])

    def add(self, job: Job, *, first: bool = False) -> None:
        # A job that was set aside for lack of room goes first, and no other may overtake it.
        entry = _Entry(job, _prefixes(job.owner, job.history), _MOST_PASSED_OVER if first else 0)
        self._entries.insert(0 if first else len(self._entries), entry)

    def peek(self, cached: Iterable[tuple[str, Sequence[int]]]) -> Job | None:
        """Returns the next unpaused job. `cached` has each owner and text that is cached, or soon will be."""
        ready = [entry for entry in self._entries if not entry.job.listener.is_behind]
        if len(ready) < 2 or ready[0].passed_over >= _MOST_PASSED_OVER or not any(e.prefixes for e in ready):
            return ready[0].job if ready else None
        known = {prefix for owner, text in cached for prefix in _prefixes(owner, text)}
        return max(ready, key=lambda entry: len(known.intersection(entry.prefixes))).job

    def remove(self, job: Job) -> None:
        at = [*self].index(job)
        for entry in self._entries[:at]:
            entry.passed_over += 1
        del self._entries[at]


def _prefixes(owner: str, tokens: Sequence[int]) -> list[int]:
    """Returns a hash of each prefix whose length is a multiple of `_STRETCH`."""
    found = [hash(owner)]
    for end in range(_STRETCH, len(tokens) + 1, _STRETCH):
        found.append(hash((found[-1], *tokens[end - _STRETCH : end])))
    return found[1:]
