"""Guesses that the text goes on as it did the last time that it ended like this.

A suffix automaton of the history finds the longest such ending, in constant time a token. Each of its states
stands for the substrings that end in the same places, and its edges are the tokens that have followed them.
What followed the same ending in earlier answers counts too.
"""

from collections.abc import Sequence
from itertools import islice

from draftline.drafting.drafters.drafter import Drafter, Guess, Node
from draftline.drafting.drafters.earlier_answers import EarlierAnswers

_MOST_FALLBACKS = 64  # Only a text like "aaaa…" needs more, and there a shorter match costs nothing.
_MOST_GUESSES = 3
_EVEN_ODDS = 3  # The length of a match that is right about half of the time.


class _State:
    __slots__ = ("edges", "length", "shorter")

    def __init__(self, length: int, shorter: "_State | None", edges: "dict[int, _State]") -> None:
        self.length = length
        """The length of the state's longest substring."""
        self.shorter = shorter
        """The suffix link: the state of the longest suffix that ends in more places."""
        self.edges = edges
        """The next state for each token that has followed, with the most recent token last."""


class Repeats(Drafter):
    name = "repeats"

    def __init__(self, earlier: EarlierAnswers | None = None) -> None:
        self._earlier = earlier or EarlierAnswers()
        self._empty = self._whole = _State(0, None, {})
        self._matches: dict[Node, tuple[_State, int]] = {}

    def __del__(self) -> None:
        # The states point at each other. Left to the garbage collector, a batch's would pile up.
        states = [self._empty]
        while states:
            states += (edges := states.pop().edges).values()
            edges.clear()

    def follow(self, history: Sequence[int]) -> None:
        for token in history[self._whole.length :]:
            self._append(token)
        self._matches.clear()

    def guess(self, node: Node) -> list[Guess]:
        own, chances = self._from_history(node), self._earlier.chances(node.recent)
        if not chances:
            return own
        for token, confidence in own:
            chances[token] = 1 - (1 - chances.get(token, 0.0)) * (1 - confidence)
        return sorted(chances.items(), key=lambda guess: -guess[1])[:_MOST_GUESSES]

    def _from_history(self, node: Node) -> list[Guess]:
        if node.parent is None:
            state, length = self._continued(self._whole, self._whole.length)
        else:
            state, length = self._continued(*self._matches[node.parent], by=node.recent[-1])
            state, length = self._continued(state.edges.get(node.recent[-1], state), length + 1)
        self._matches[node] = state, length
        if state is self._empty:
            return []
        confidence = length / (length + _EVEN_ODDS) * 2 / (len(state.edges) + 1)
        latest = islice(reversed(state.edges), _MOST_GUESSES)
        return [(token, confidence / rank) for rank, token in enumerate(latest, 1)]

    def _continued(self, state: _State, length: int, by: int | None = None) -> tuple[_State, int]:
        """Returns the state and length of a match's longest suffix that `by` (or any token) has followed."""
        for _ in range(_MOST_FALLBACKS):
            if state.shorter is None:
                break
            if by in state.edges or (by is None and state.edges):
                return state, length
            state = state.shorter
            length = state.length
        return self._empty, 0

    def _append(self, token: int) -> None:
        state: _State | None = self._whole
        self._whole = whole = _State(self._whole.length + 1, self._empty, {})
        while state and token not in state.edges:
            state.edges[token] = whole
            state = state.shorter
        if state is None:
            return
        whole.shorter = seen = state.edges[token] = state.edges.pop(token)
        if seen.length > state.length + 1:  # Only its shorter substrings end here too, so it splits.
            whole.shorter = seen.shorter = split = _State(state.length + 1, seen.shorter, dict(seen.edges))
            while state and state.edges.get(token) is seen:
                state.edges[token] = split
                state = state.shorter
