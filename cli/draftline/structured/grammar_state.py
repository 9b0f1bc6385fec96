"""Holds a reply to a GBNF grammar, which may name tokens of the model beside plain text."""

from array import array
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from draftline.decoding.constraint import Forced
from draftline.structured.gbnf import Grammar, Lexeme, unusable
from draftline.structured.matcher import FIRST_SPECIAL, Matcher
from draftline.structured.token_masks import Alphabet, TokenMask

_PATIENCE_SECONDS = 0.5
"""Every request waits for a matcher, and a very ambiguous grammar makes it slower with each token."""
_LONGEST_FORCED = 12
_MOST_READINGS = 8
"""A token may fit both as text and by its number. Dropping further readings lets no wrong token in."""

_Spans = list[tuple[int, int]]


@dataclass(frozen=True)
class _Reading:
    """The bytes and special symbols so far. Implements `token_masks.Prefix`."""

    matcher: Matcher
    text: "array[int]"
    watched: str | None = None

    @property
    def is_complete(self) -> bool:
        return self.matcher.is_complete(self.text)

    def after(self, more: str) -> "_Reading | None":
        # Control tokens lie above 255. To llguidance, 255 itself starts a special symbol.
        return self.with_symbols([*map(ord, more)]) if max(more) < "\xff" and "\0" not in more else None

    def with_symbols(self, more: list[int]) -> "_Reading | None":
        fits = self.matcher.accepts(self.text, more)
        return _Reading(self.matcher, self.text + array("i", more)) if fits else None

    def expected(self) -> str:
        found = b""
        while len(found) < _LONGEST_FORCED:
            only = self.matcher.next_bytes(self.text + array("i", [*found]))
            if len(only) != 1 or only == b"\xff":
                break
            found += only
        return found.decode("latin-1")


@dataclass(frozen=True)
class GrammarPosition:
    """Implements `decoding.constraint.GrammarState`."""

    alphabet: Alphabet
    references: Sequence[Callable[[NDArray[np.intp]], NDArray[np.bool_]]]
    """For each of the grammar's references to tokens, a test of which tokens it stands for."""
    readings: Sequence[_Reading]

    def allows(self, tokens: NDArray[np.intp]) -> NDArray[np.bool_]:
        allowed = np.zeros(len(tokens), np.bool_)
        for reading in self.readings:
            allowed |= TokenMask(self.alphabet, reading).allows(tokens)
            for symbol, covers in enumerate(self.references, FIRST_SPECIAL):
                if reading.with_symbols([symbol]):
                    allowed |= covers(tokens)
        return allowed

    def after(self, token: int) -> "GrammarPosition | None":
        found: list[object] = []
        for reading in self.readings:
            found.append((mask := TokenMask(self.alphabet, reading).after(token)) and mask.text)
            for symbol, covers in enumerate(self.references, FIRST_SPECIAL):
                if (following := reading.with_symbols([symbol])) and covers(np.array([token]))[0]:
                    found.append(following)
        readings = [one for one in found if isinstance(one, _Reading)][:_MOST_READINGS]
        return replace(self, readings=readings) if readings else None

    def forced(self) -> Forced:
        return self.alphabet.starts_of(self.readings[0].expected())


def start_of(grammar: Grammar, alphabet: Alphabet, tokenize: Callable[[str], list[int]]) -> GrammarPosition:
    def test_for(reference: Lexeme) -> Callable[[NDArray[np.intp]], NDArray[np.bool_]]:
        spans, is_negated = _spans(reference, grammar.subject, alphabet, tokenize), reference.text[0] == "!"

        def covers(tokens: NDArray[np.intp]) -> NDArray[np.bool_]:
            named = np.logical_or.reduce([(first <= tokens) & (tokens <= last) for first, last in spans])
            usable = (tokens < len(alphabet.symbols)) & ~np.isin(tokens, [*alphabet.end_tokens])
            if is_negated:  # A control token is allowed only where it is named.
                return np.asarray(usable & ~named & alphabet.is_text.take(tokens, mode="clip"))
            return np.asarray(usable & named)

        return covers

    start = _Reading(Matcher(grammar.matcher, _PATIENCE_SECONDS), array("i"))
    return GrammarPosition(alphabet, [*map(test_for, grammar.tokens)], [start])


def _spans(
    reference: Lexeme, subject: str, alphabet: Alphabet, tokenize: Callable[[str], list[int]]
) -> _Spans:
    """Returns the ids that a reference such as `<think>` or `<[1,5-9]>` names, from first to last."""
    name, is_wanted = reference.text.removeprefix("!"), not reference.text.startswith("!")
    if name.startswith("<["):
        spans = [(int(one.split("-")[0]), int(one.split("-")[-1])) for one in name[2:-2].split(",")]
    else:
        spans = [(tokens[0], tokens[0])] if len(tokens := tokenize(name)) == 1 else []
    size = len(alphabet.symbols)
    if not spans or any(first > last or (is_wanted and first >= size) for first, last in spans):
        raise unusable(subject, reference.line, f"{name[:40]!r} is no token of this model")
    if is_wanted and spans in ([(token, token)] for token in alphabet.end_tokens):
        raise unusable(subject, reference.line, f"{name[:40]} ends a reply by itself")
    return spans
