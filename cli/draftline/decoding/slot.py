"""One text in a model's cache. It is given whole histories, so a rollback is just another history."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from draftline.decoding.model import DeviceStates, Model, Read, States


class Reading(NamedTuple):
    """What a slot is to read in a pass: a chain that continues its text, and then nodes of its tree.

    The tree hangs from the text's last token, which is row 0. Each of its tokens takes the next row, and
    names its parent by row.
    """

    slot: "Slot"
    chain: Sequence[int]
    outputs: int
    """How many of the chain's last tokens to score. Every node is scored."""
    tokens: Sequence[int] = ()
    parents: Sequence[int] = ()
    more: bool = False
    """Whether the chain is a chunk of a prompt, with more to follow."""
    states: States | DeviceStates | None = None
    """For a draft head: a hidden state for each token of the chain, and then for each token of the tree."""

    @property
    def width(self) -> int:
        return len(self.chain) + len(self.tokens)


class _Span(NamedTuple):
    """Consecutive cells that one slot read. Slots that share some of them have the same `origin`."""

    origin: object
    start: int
    end: int


class Slot:
    def __init__(self, model: Model, owner: str) -> None:
        self.model, self.number, self.owner = model, model.open_slot(), owner
        self.tokens: list[int] = []
        """The text that the cache holds."""
        self.snapshot: tuple[int, bytes] | None = None
        """For a recurrent model: a position near the end of the prompt, and the saved state there."""
        self.is_mid_prompt = False
        self.asked = 0
        """The length of the prompt for which it was last handed out."""
        self._rows: dict[tuple[int, int], int] = {}
        """The row of each tree node in the cache, keyed by its parent's row and its token."""
        self._spans: list[_Span] = []
        self._own: object = None
        """The `origin` of the slot's last span, as long as no other slot shares that span."""

    def rewind(self, history: Sequence[int]) -> int:
        """Drop whatever is not a prefix of `history`, and return how many tokens are left."""
        return self._keep(history, shared_length(self.tokens, history), len(history))

    def advance(self, history: Sequence[int], end: int) -> int:
        """Like `rewind(history[:end])`, but compares nothing: the slot's text must start `history`."""
        return self._keep(history, min(len(self.tokens), end), end)

    def _keep(self, history: Sequence[int], length: int, end: int) -> int:
        """Keeps `length` tokens, and the nodes of the tree that continue them as `history[:end]` does."""
        path: list[int] = []
        root, row = length - 1, 0
        for token in (
            history[length : min(length + len(self._rows), end)] if length == len(self.tokens) else ()
        ):
            if not (row := self._rows.get((row, token), 0)):
                break
            if root + row == length and not path:
                length += 1
            else:
                path.append(root + row)
        self._rows = {}
        self._hold(history, self.model.truncate(self.number, length, path))
        return len(self.tokens)

    def scoring(
        self, history: Sequence[int], outputs: int, tokens: Sequence[int] = (), parents: Sequence[int] = ()
    ) -> Reading:
        """Advances the slot, and returns a reading that scores the last `outputs` tokens and then a tree."""
        start = self.advance(history, len(history) - outputs)
        return Reading(self, history[start:], outputs, tokens, parents)

    def growing(self, tokens: Sequence[int], parents: Sequence[int]) -> Reading:
        """Returns a reading that adds nodes to the tree that was scored last, and scores only those."""
        return Reading(self, (), 0, tokens, parents)

    def as_read(self, reading: Reading) -> Read:
        _, chain, outputs, tokens, parents, more, states = reading
        root = len(self.tokens) + len(chain) - 1
        cells = [*range(len(self.tokens) - 1, root), *(root + parent for parent in parents)]
        start = len(self.tokens) + len(self._rows)
        return Read(self.number, [*chain, *tokens], start, outputs + len(tokens), cells, more, states)

    def note_read(self, reading: Reading) -> None:
        self.tokens += reading.chain
        self._fit_spans()
        self.is_mid_prompt = reading.more
        for node in zip(reading.parents, reading.tokens, strict=True):
            self._rows[node] = len(self._rows) + 1

    def share_from(self, source: "Slot", length: int) -> None:
        """Replaces this slot's text with the first `length` tokens of `source`, sharing their cells."""
        self.model.share(source.number, self.number, length)
        self._rows, self.tokens = {}, source.tokens[:length]
        self._spans = [*source._spans] if self.model.can_branch else []  # A parked text's cells are copied.
        self._own = source._own = None
        self._fit_spans()

    def restore(self, history: Sequence[int], end: int, state: bytes) -> bool:
        """Extends the slot to `history[:end]` with a state from `Model.save`. Returns whether that worked."""
        if restored := self.model.restore(self.number, end, state):
            self.tokens = []
            self._hold(history, end)
        else:
            self.rewind(self.tokens if self.model.can_branch else ())
        return restored

    def _hold(self, history: Sequence[int], length: int) -> None:
        del self.tokens[length:]
        self.tokens += history[len(self.tokens) : length]
        self._fit_spans()

    def _fit_spans(self) -> None:
        spans, length = self._spans, len(self.tokens)
        while spans and spans[-1].start >= length:
            spans.pop()
        if spans and (spans[-1].end >= length or spans[-1].origin is self._own):
            spans[-1] = _Span(spans[-1].origin, spans[-1].start, length)
        elif length:
            self._own = object()
            spans.append(_Span(self._own, spans[-1].end if spans else 0, length))


def cells_held(slots: Iterable[Slot]) -> int:
    """Returns how many cells the slots hold. A shared cell counts once."""
    longest: dict[object, int] = {}
    nodes = 0
    for slot in slots:
        nodes += len(slot._rows)
        for origin, start, end in slot._spans:
            longest[origin] = max(longest.get(origin, 0), end - start)
    return nodes + sum(longest.values())


def shared_length(first: list[int], second: Sequence[int]) -> int:
    """Returns the length of the common prefix of two sequences."""
    second = second if isinstance(second, list) else list(second)
    # Bisecting on list comparisons, which run in C, beats walking a long context token by token.
    low, high = 0, min(len(first), len(second))
    if first[:high] == second[:high]:
        return high
    while low < high:
        middle = (low + high + 1) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low
