"""Turns text into tokens and back, with a loaded model's tokenizer."""

import ctypes
import re
import string
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import llama_cpp

from draftline.storage import records

_CONTROL_OR_UNKNOWN = llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
_OF_GPT_OSS = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>")
"""Control tokens that llama.cpp turns into ordinary ones as it loads them."""


class _Census(NamedTuple):
    controls: list[int]
    ends: list[int]
    longest_piece: int


class Vocabulary:
    """Implements `text.prompts.Tokenizer`. Valid for as long as its model is open."""

    def __init__(self, model: llama_cpp.llama_model_p, path: Path) -> None:
        vocab = llama_cpp.llama_model_get_vocab(model)
        assert vocab is not None
        self.handle = vocab
        self.size: int = llama_cpp.llama_vocab_n_tokens(vocab)
        template = llama_cpp.llama_model_chat_template(model, None)
        self.chat_template = template.decode(errors="replace") if template else None
        bos = llama_cpp.llama_vocab_bos(vocab)
        self.bos_text = self.name(bos)
        self.eos_text = self.name(llama_cpp.llama_vocab_eos(vocab))
        self.leading_token = bos if bos >= 0 and llama_cpp.llama_vocab_get_add_bos(vocab) else None

        census = self._census(path)
        self.control_tokens = {self.name(token): token for token in census.controls}
        self._disguised = self._disguised_controls()
        self.control_tokens |= self._disguised
        self.end_tokens = frozenset(census.ends)
        self.message_ends = self.end_tokens | {self._disguised.get("<|end|>", -1)}
        self.longest_piece = census.longest_piece

    def tokenize(self, text: str, *, parse_control: bool) -> list[int]:
        if parse_control or not self._disguised:
            return self._tokenize(text, parse_control=parse_control)
        # llama.cpp would match gpt-oss's control tokens even so, unless the text is split inside them.
        inside = "(?<=<)(?=" + "|".join(re.escape(name[1:]) for name in self._disguised) + ")"
        return [
            token for part in re.split(inside, text) for token in self._tokenize(part, parse_control=False)
        ]

    def framed(self, text: str) -> list[int]:
        """Returns a text's tokens between those that the file asks for, such as BERT's [CLS] and [SEP]."""
        return self._tokenize(text, parse_control=False, is_framed=True)

    def _tokenize(self, text: str, *, parse_control: bool, is_framed: bool = False) -> list[int]:
        data = text.encode()
        # A token covers at least a byte, but SentencePiece may put a space before each part.
        room = 2 * len(data) + 8
        while True:
            tokens = (llama_cpp.llama_token * room)()
            count = llama_cpp.llama_tokenize(
                self.handle, data, len(data), tokens, room, is_framed, parse_control
            )
            if count >= 0:
                return tokens[:count]
            room = -count

    def basic_tokens(self) -> set[int]:
        """Returns the tokens that any text may need: control tokens, ASCII characters and white space."""
        texts = [*string.printable, *(blank * count for blank in " \n" for count in range(2, 17))]
        spelt = {token for text in texts for token in self.tokenize(text, parse_control=False)}
        return spelt | {*self.control_tokens.values(), *self.end_tokens}

    def piece(self, token: int) -> bytes:
        """A token's bytes. A control token has none, unless it is one of gpt-oss's."""
        if not 0 <= token < self.size:  # llama.cpp would abort.
            raise IndexError(f"token {token} is outside a vocabulary of {self.size}")
        return self._pieces([token])[0]

    @cached_property
    def pieces(self) -> list[bytes]:
        return self._pieces(range(self.size))

    def _pieces(self, tokens: Sequence[int]) -> list[bytes]:
        text = ctypes.create_string_buffer(room := 4 * self.longest_piece + 16)
        write = llama_cpp.llama_token_to_piece
        return [ctypes.string_at(text, write(self.handle, token, text, room, 0, False)) for token in tokens]

    @property
    def gap_tokens(self) -> tuple[int, ...]:
        """The fill-in-the-middle tokens for the prefix, suffix and middle, or () if the model lacks any."""
        getters = llama_cpp.llama_vocab_fim_pre, llama_cpp.llama_vocab_fim_suf, llama_cpp.llama_vocab_fim_mid
        tokens = tuple(getter(self.handle) for getter in getters)
        return tokens if min(tokens) >= 0 else ()

    def _disguised_controls(self) -> dict[str, int]:
        found = {name: self._tokenize(name, parse_control=False) for name in _OF_GPT_OSS}
        whole = {name: tokens[0] for name, tokens in found.items() if len(tokens) == 1}
        return whole if "<|channel|>" in whole else {}

    def _census(self, path: Path) -> _Census:
        """Scans the vocabulary. That takes three calls for each token, so the result is cached on disk."""
        record = records.path_for("vocabularies", records.file_identity(path), llama_cpp.__version__)
        match records.read(record):
            case [list(controls), list(ends), int(longest)] if 0 < longest < 2**28 and all(
                isinstance(token, int) and 0 <= token < self.size for token in (*controls, *ends)
            ):
                return _Census(controls, ends, longest)
        vocab, ids = self.handle, range(self.size)
        census = _Census(
            [i for i in ids if llama_cpp.llama_vocab_get_attr(vocab, i) & _CONTROL_OR_UNKNOWN],
            [i for i in ids if llama_cpp.llama_vocab_is_eog(vocab, i)],
            max(len(llama_cpp.llama_vocab_get_text(vocab, i)) for i in ids) or 1,
        )
        records.write(record, census)
        return census

    def name(self, token: int) -> str:
        """Returns a token as the file spells it, or "" if there is no such token."""
        if not 0 <= token < self.size:
            return ""
        text: bytes = llama_cpp.llama_vocab_get_text(self.handle, token)
        return text.decode(errors="replace")
