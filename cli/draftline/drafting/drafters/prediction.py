"""Guesses from a text that the answer is expected to resemble, and finds its place again after an edit."""

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from draftline.decoding.job import PredictedText
from draftline.drafting.drafters.drafter import Drafter, Guess, Node

_EVEN_ODDS = 0.25
"""The odds that a match goes on are its length over this. Edits are rare, so they soon become high."""
_LONGEST_COMPARED = 24
_NEAREST = 6
"""How many candidate places are compared on each side of the last sure place."""
_SURE = 4
"""A match of this many tokens is taken to be the right place."""
_NEAR = 40
"""The answer is likeliest to rejoin the text within this many tokens after the last sure place."""
_RESUMES = 0.25
"""The chance that the text goes on at the last sure place, as at the start or after an insertion."""


class _Place(NamedTuple):
    next: int
    """The index of the token that should follow."""
    matched: int
    """How many tokens before it have matched. 0 means that the place is lost."""
    last_sure: int


class Prediction(Drafter):
    name = "prediction"

    def __init__(self, text: PredictedText, prompt_length: int) -> None:
        self._tokens, self._ends, self._followed = text.tokens, text.ends, prompt_length
        self._place = _Place(0, 1, 0)
        self._places: dict[Node, _Place] = {}

    def follow(self, history: Sequence[int]) -> None:
        for end in range(self._followed + 1, len(history) + 1):
            self._place = self._after(self._place, history[max(end - _LONGEST_COMPARED, 0) : end])
        self._followed = len(history)
        self._places.clear()

    def guess(self, node: Node) -> list[Guess]:
        place = self._after(self._places[node.parent], node.recent) if node.parent else self._place
        at, matched, last_sure = self._places[node] = place
        guesses: dict[int, float] = {}
        if matched and at < len(self._tokens):
            guesses[self._tokens[at]] = matched / (matched + _EVEN_ODDS) / (1 if matched >= _SURE else 1.7)
        if matched < _SURE and last_sure < len(self._tokens):
            guesses.setdefault(self._tokens[last_sure], _RESUMES / (1 + matched))
        return list(guesses.items())

    def _after(self, place: _Place, recent: Sequence[int]) -> _Place:
        """Returns the place in the prediction after one more token, which is the last of `recent`."""
        at, matched, last_sure = place
        goes_on = matched and at < len(self._tokens) and self._tokens[at] == recent[-1]
        if goes_on and matched >= _SURE:
            return _Place(at + 1, matched + 1, at + 1)
        found = {end: self._match_length(end, recent) for end in self._candidates(last_sure, recent)}
        if goes_on:
            found[at + 1] = matched + 1

        def merit(end: int) -> tuple[int, int]:
            return found[end] + 2 * (0 < end - last_sure <= _NEAR), -abs(end - last_sure)

        if not found:
            return _Place(at, 0, last_sure)
        best = max(found, key=merit)
        return _Place(best, found[best], best if found[best] >= _SURE else last_sure)

    def _candidates(self, last_sure: int, recent: Sequence[int]) -> list[int]:
        candidates = []
        for length in (1, 3):
            ends = self._ends.get(tuple(recent[-length:]), [])
            middle = bisect_left(ends, last_sure + 1)
            candidates += ends[max(middle - _NEAREST, 0) : middle + _NEAREST]
        return candidates

    def _match_length(self, end: int, recent: Sequence[int]) -> int:
        most = min(end, len(recent), _LONGEST_COMPARED)
        return next((n for n in range(most) if self._tokens[end - 1 - n] != recent[-1 - n]), most)


class Copies(Prediction):
    """Follows the prompt in the spellings of `text/respelling.py`. The answer may copy any part, or none."""

    name = "copies"

    def __init__(self, text: PredictedText, prompt_length: int) -> None:
        super().__init__(text, prompt_length)
        self._place = _Place(0, 0, 0)

    def guess(self, node: Node) -> list[Guess]:
        guesses, place = super().guess(node), self._places[node]
        if place.last_sure:
            return guesses
        return [
            (token, confidence * place.matched / _SURE) for token, confidence in guesses[:1] if place.matched
        ]
