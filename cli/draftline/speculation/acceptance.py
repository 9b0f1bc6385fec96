"""Acceptance rules: which tokens one pass of the main model commits."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from draftline.speculation.draft import Draft
from draftline.speculation.model import Logits
from draftline.speculation.sampling import Sampler


class Token(NamedTuple):
    id: int
    drafted: bool


Rule = Callable[[Draft, Logits, Sequence[int], Sampler], Iterator[Token]]


def exact(draft: Draft, rows: Logits, history: Sequence[int], sampler: Sampler) -> Iterator[Token]:
    """The main model picks as it would alone, for as long as the draft foresaw its picks."""
    path = list(history)
    row: int | None = 0
    while row is not None:
        token = sampler.pick(rows[row], path)
        path.append(token)
        row = draft.child(row, token)
        yield Token(token, drafted=row is not None)


RULES: dict[str, Rule] = {"exact": exact}
