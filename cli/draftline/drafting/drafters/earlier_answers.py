"""Counts which tokens followed which in finished answers, so that the next answer can be drafted from them.

The idea is that of SuffixDecoding (arXiv 2411.04975). Its suffix tree is replaced by a table of a few context
lengths, so a lookup takes the same time however much is kept, and the stalest entry can be dropped.
"""

from collections import OrderedDict
from collections.abc import Sequence

_LENGTHS = (1, 2, 4, 8, 16)
_MOST_CONTEXTS = 2**15
_MOST_FOLLOWERS = 3
_MOST_TOKENS = 2048
"""How much of one answer is kept. All of a longer one would push every other out."""
_MEMORY = 32
"""A context's counts fade once it has been seen this often, so that a new habit soon replaces an old one."""
_DOUBT = 1.5
"""What the shorter contexts say counts as this many sightings of a longer one."""


class EarlierAnswers:
    def __init__(self) -> None:
        self._contexts: OrderedDict[int, tuple[float, tuple[tuple[float, int], ...]]] = OrderedDict()
        """By a context's hash: how often it was seen, and the counts and ids of its commonest followers."""

    def add(self, history: Sequence[int], start: int) -> None:
        """Counts the answer that begins at `start`. Its first tokens have the prompt's end as context."""
        for at in range(start, min(len(history), start + _MOST_TOKENS)):
            for length in _LENGTHS:
                if length <= at:
                    self._count(hash(tuple(history[at - length : at])), history[at])

    def chances(self, recent: tuple[int, ...]) -> dict[int, float]:
        """Returns how likely some tokens are to follow `recent`. A longer context revises a shorter one."""
        chances: dict[int, float] = {}
        for length in _LENGTHS:
            if length > len(recent) or not (found := self._contexts.get(hash(recent[-length:]))):
                break
            seen, followers = found
            chances = {token: chance * _DOUBT / (seen + _DOUBT) for token, chance in chances.items()}
            for count, token in followers:
                chances[token] = chances.get(token, 0.0) + count / (seen + _DOUBT)
        return chances

    def _count(self, context: int, token: int) -> None:
        seen, followers = self._contexts.pop(context, (0.0, ()))
        fading = min((_MEMORY - 1) / max(seen, 1), 1)
        own = 1 + fading * sum(count for count, other in followers if other == token)
        others = sorted(
            ((fading * count, other) for count, other in followers if other != token), reverse=True
        )
        self._contexts[context] = fading * seen + 1, ((own, token), *others[: _MOST_FOLLOWERS - 1])
        if len(self._contexts) > _MOST_CONTEXTS:
            self._contexts.popitem(last=False)
