"""Translates between the tokens of two vocabularies, by the bytes that they stand for."""

from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import groupby
from typing import Protocol


class Vocabulary(Protocol):
    size: int
    eos_text: str
    leading_token: int | None
    control_tokens: dict[str, int]

    @property
    def end_tokens(self) -> Collection[int]: ...

    def tokenize(self, text: str, *, parse_control: bool) -> list[int]: ...

    def piece(self, token: int) -> bytes: ...


class _ByteTokenizer:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self.vocabulary = vocabulary
        self.names = {token: name for name, token in vocabulary.control_tokens.items()}

    def tokenize(self, data: bytes) -> list[int]:
        """Tokenize bytes as if they stood in the middle of a text.

        SentencePiece adds a space at the start of a text, so the second try puts a line break first.
        """
        vocabulary = self.vocabulary
        with suppress(UnicodeDecodeError):
            for before in ("", "\n"):
                tokens = vocabulary.tokenize(before + data.decode(), parse_control=False)
                tokens = tokens[len(vocabulary.tokenize(before, parse_control=False)) :]
                if b"".join(map(vocabulary.piece, tokens)) == data:
                    return tokens
        return self._greedily(data)

    def _greedily(self, data: bytes) -> list[int]:
        """Tokenize by longest match, as for part of a character. A byte that has no token is left out."""
        tokens, at = [], 0
        while at < len(data):
            ends = range(min(at + 16, len(data)), at, -1)
            end = next((end for end in ends if data[at:end] in self._by_piece), None)
            tokens += [self._by_piece[data[at:end]]] if end else []
            at = end or at + 1
        return tokens

    @cached_property
    def _by_piece(self) -> dict[bytes, int]:
        return {self.vocabulary.piece(token): token for token in reversed(range(self.vocabulary.size))}


class Translation:
    """Implements `drafting.drafters.translated.Translation`."""

    def __init__(self, main: Vocabulary, draft: Vocabulary) -> None:
        self._main, self._draft = _ByteTokenizer(main), _ByteTokenizer(draft)
        self._to_draft: dict[int, Sequence[int]] = {}
        self._to_main: dict[int, int | None] = {}

    def text_to_draft(self, tokens: Sequence[int]) -> list[int]:
        main, leading = self._main.vocabulary, self._draft.vocabulary.leading_token
        found = [] if leading is None else [leading]
        tokens = tokens[1:] if tokens[0] == main.leading_token else tokens
        for is_control, run in groupby(tokens, self._main.names.__contains__):
            if is_control:
                found += (token for control in run for token in self.to_draft(control))
            else:
                found += self._draft.tokenize(b"".join(map(main.piece, run)))
        return found or [0]

    def to_draft(self, token: int) -> Sequence[int]:
        """Returns the draft model's tokens for a main model's token.

        A control token that the draft model lacks is spelt out as text, since its name still carries meaning.
        """
        if token not in self._to_draft:
            name, controls = self._main.names.get(token), self._draft.vocabulary.control_tokens
            data = self._main.vocabulary.piece(token) if name is None else name.encode()
            self._to_draft[token] = (
                [controls[name]] if name in controls else self._draft.tokenize(data) or [0]
            )
        return self._to_draft[token]

    def to_main(self, token: int) -> int | None:
        if token not in self._to_main:
            main, draft = self._main.vocabulary, self._draft.vocabulary
            if (name := self._draft.names.get(token)) is None:
                self._to_main[token] = next(iter(self._main.tokenize(draft.piece(token))), None)
            elif name in main.control_tokens or token not in draft.end_tokens:
                self._to_main[token] = main.control_tokens.get(name)
            else:
                self._to_main[token] = main.control_tokens.get(main.eos_text)
        return self._to_main[token]
