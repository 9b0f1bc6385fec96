"""Turns a rule about text, such as a JSON Schema, into a mask of the tokens that may come next.

Such a rule reads a reply as *symbols*: each byte is one character, as in Latin-1, and each control
token is its mark. So `[TOOL_CALLS]` cannot be mistaken for the same letters in ordinary text, and half of a
UTF-8 character is no problem either.
"""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from draftline.decoding.constraint import Forced
from draftline.text.reasoning import mark_of

_MANY = 256
"""Above this many tokens, those with an impossible first or second symbol are first ruled out in bulk."""
_LONGEST_GUESS = 24
_SURE, _MAY_GO_ON, _SHORTER = 0.85, 0.45, 0.1
"""Confidence in a forced text's longest first token, in that if it spans the text, and in the runner-up."""


class Prefix(Protocol):
    """An immutable prefix of a valid text, in symbols."""

    @property
    def watched(self) -> str | None:
        """If this is not None, any text that has none of these symbols may come next."""
        ...

    @property
    def is_complete(self) -> bool: ...

    def after(self, more: str) -> "Prefix | None": ...

    def expected(self) -> str:
        """Returns the text that has to come next."""
        ...


class Alphabet:
    """The symbols of each token of a vocabulary."""

    def __init__(self, pieces: Sequence[bytes], controls: Iterable[int], end_tokens: Collection[int]) -> None:
        self.end_tokens = end_tokens
        self.symbols = [piece.decode("latin-1") for piece in pieces]
        for token in controls:
            self.symbols[token] = mark_of(token)
        self._having: dict[str, NDArray[np.bool_]] = {}

    @cached_property
    def tokens(self) -> dict[str, int]:
        """Maps text to its token. The later of two wins, as SentencePiece lists fallback bytes first."""
        return {text: token for token, text in enumerate(self.symbols)}

    @cached_property
    def beginnings(self) -> list[NDArray[np.intp]]:
        """For each token, a number that stands for its first symbol, and one for its first two."""
        numbers: dict[str, int] = {}
        return [
            np.array([numbers.setdefault(text[:length], len(numbers)) for text in self.symbols])
            for length in (1, 2)
        ]

    @cached_property
    def is_text(self) -> NDArray[np.bool_]:
        """Whether each token is plain text, and neither empty nor a control token."""
        return np.array([bool(text) and max(text) <= "\xff" for text in self.symbols])

    def having(self, some: str) -> NDArray[np.bool_]:
        """Whether each token has one of these symbols, or ends the reply."""
        if some not in self._having:
            wanted = set(some)
            self._having[some] = np.array([not wanted.isdisjoint(text) for text in self.symbols])
            self._having[some][[*self.end_tokens]] = True
        return self._having[some]

    def starts_of(self, text: str) -> Forced:
        """Returns the two longest tokens that start `text`. A model may still split it another way."""
        lengths = (
            length for length in range(min(len(text), _LONGEST_GUESS), 0, -1) if text[:length] in self.tokens
        )
        return [
            (self.tokens[text[:length]], confidence if rank or length < len(text) else _MAY_GO_ON)
            for rank, (confidence, length) in enumerate(zip((_SURE, _SHORTER), lengths, strict=False))
        ]


@dataclass(frozen=True)
class TokenMask:
    """Allows the tokens with which a text stays valid. Implements `decoding.constraint.GrammarState`."""

    alphabet: Alphabet
    text: Prefix

    def allows(self, tokens: NDArray[np.intp]) -> NDArray[np.bool_]:
        alphabet, watched = self.alphabet, self.text.watched
        allowed = np.zeros(len(tokens), np.bool_)
        asked = np.flatnonzero(tokens < len(alphabet.symbols))  # A draft's vocabulary may be padded more.
        if watched is not None:
            allowed[asked] = True
            asked = asked[alphabet.having(watched)[tokens[asked]]]
            allowed[asked] = False
        for length in (1, 2):
            if len(asked) > _MANY:
                asked = asked[self._may_begin(tokens[asked], length)]
        allowed[asked] = [self.after(token) is not None for token in tokens[asked].tolist()]
        return allowed

    def after(self, token: int) -> "TokenMask | None":
        if token in self.alphabet.end_tokens:
            return self if self.text.is_complete else None
        more = self.alphabet.symbols[token] if token < len(self.alphabet.symbols) else ""
        if not more:
            return None if self.text.watched is None else self
        following = self.text.after(more)
        return None if following is None else TokenMask(self.alphabet, following)

    def forced(self) -> Forced:
        return self.alphabet.starts_of(self.text.expected())

    def _may_begin(self, tokens: NDArray[np.intp], length: int) -> NDArray[np.bool_]:
        alphabet = self.alphabet
        _, firsts, groups = np.unique(
            alphabet.beginnings[length - 1][tokens], return_index=True, return_inverse=True
        )
        fits = np.array(
            [self.text.after(alphabet.symbols[one][:length]) is not None for one in tokens[firsts].tolist()]
        )
        return np.asarray(fits[groups] | np.isin(tokens, [*alphabet.end_tokens]))
