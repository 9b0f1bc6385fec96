"""Holds a reply to a GBNF grammar, with llama.cpp's grammar sampler wrapped as immutable states."""

import codecs
import ctypes
import re
import weakref

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from draftline.backend import library
from draftline.backend.vocabulary import Vocabulary
from draftline.decoding.constraint import Forced
from draftline.structured.gbnf import Grammar, Lexeme, unusable
from draftline.structured.token_masks import Alphabet

_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])
_LONGEST_FORCED = 12


class Grammars:
    """Parses grammars for one vocabulary."""

    def __init__(self, vocabulary: Vocabulary, alphabet: Alphabet) -> None:
        self.vocabulary, self.alphabet, self.pieces = vocabulary, alphabet, vocabulary.pieces
        letters = filter(alphabet.tokens.__contains__, map(chr, range(128)))
        self.letters = np.array([alphabet.tokens[letter] for letter in letters], np.intp)
        # llama.cpp would match a control token by its name, and a piece only up to a zero byte, but that is
        # not the text that reaches the answer. It also accepts some byte sequences that are not UTF-8.
        self.usable = np.array([bool(piece) and 0 not in piece for piece in self.pieces])
        self.usable[list(vocabulary.control_tokens.values())] = False
        self.usable[list(vocabulary.end_tokens)] = True
        self._latest: tuple[Grammar, State] | None = None
        self.whole = np.array([_left_over(piece) == b"" for piece in self.pieces])

    def start(self, grammar: Grammar) -> "State":
        """Returns the grammar's initial state."""
        if not ((latest := self._latest) and latest[0] is grammar):
            self._latest = latest = grammar, self._parse(grammar)
        return latest[1]

    def _parse(self, grammar: Grammar) -> "State":
        usable = self.usable.copy()
        for reference in grammar.tokens:  # A control token is usable only if the grammar names it.
            for first, last in self._ranges(reference, grammar.subject):
                usable[first : last + 1] |= not reference.text.startswith("!")
        library.take_error()
        sampler = llama_cpp.llama_sampler_init_grammar(self.vocabulary.handle, grammar.gbnf.encode(), b"root")
        if sampler:
            return State(self, usable, sampler, b"")
        if rule := re.search(r"left recursion.* (\d+)", cause := library.take_error()):
            raise unusable(grammar.subject, grammar.lines.get(int(rule[1])), "it leads to left recursion")
        raise unusable(grammar.subject, None, cause)

    def _ranges(self, reference: Lexeme, subject: str) -> list[tuple[int, int]]:
        """Returns the ids that a reference such as `<think>` or `<[1,5-9]>` names, from first to last."""
        name, vocabulary = reference.text.removeprefix("!"), self.vocabulary
        if name.startswith("<["):
            ranges = [(int(one.split("-")[0]), int(one.split("-")[-1])) for one in name[2:-2].split(",")]
        else:
            tokens = vocabulary.tokenize(name, parse_control=True)
            ranges = [(tokens[0], tokens[0])] if len(tokens) == 1 else []
        is_wanted = not reference.text.startswith("!")
        if not ranges or any(
            first > last or (is_wanted and first >= vocabulary.size) for first, last in ranges
        ):
            raise unusable(subject, reference.line, f"{name[:40]!r} is no token of this model")
        if is_wanted and ranges in ([(token, token)] for token in vocabulary.end_tokens):
            raise unusable(subject, reference.line, f"{name[:40]} ends a reply by itself")
        return ranges


class State:
    """Implements `decoding.constraint.GrammarState`."""

    def __init__(
        self,
        grammars: Grammars,
        usable: NDArray[np.bool_],
        sampler: "llama_cpp.llama_sampler_p",
        unfinished: bytes,
    ) -> None:
        self._grammars, self._usable, self._sampler = grammars, usable, sampler
        self._unfinished = unfinished
        """The bytes so far of an incomplete UTF-8 character."""
        weakref.finalize(self, llama_cpp.llama_sampler_free, sampler)

    def allows(self, tokens: NDArray[np.intp]) -> NDArray[np.bool_]:
        grammars = self._grammars
        candidates = np.zeros(len(tokens), _CANDIDATE)
        candidates["id"] = tokens
        array = llama_cpp.llama_token_data_array(
            ctypes.cast(candidates.ctypes.data, llama_cpp.llama_token_data_p), len(tokens), -1, False
        )
        llama_cpp.llama_sampler_apply(self._sampler, ctypes.byref(array))
        allowed: NDArray[np.bool_] = (candidates["logit"] == 0) & self._usable[tokens]
        for at in np.flatnonzero(allowed if self._unfinished else allowed & ~grammars.whole[tokens]):
            piece = grammars.pieces[tokens[at]]
            allowed[at] = bool(piece) and _left_over(self._unfinished + piece) is not None
        return allowed

    def after(self, token: int) -> "State | None":
        if not self.allows(np.array([token]))[0]:  # llama.cpp would abort.
            return None
        sampler = llama_cpp.llama_sampler_clone(self._sampler)
        llama_cpp.llama_sampler_accept(sampler, token)
        return State(
            self._grammars,
            self._usable,
            sampler,
            _left_over(self._unfinished + self._grammars.pieces[token]) or b"",
        )

    def forced(self) -> Forced:
        """Finds the text that the grammar forces next.

        llama.cpp has no call for that, so this tries every ASCII character, for as long as only one fits.
        """
        letters, alphabet, text = self._grammars.letters, self._grammars.alphabet, ""
        state: State | None = self
        while state and len(text) < _LONGEST_FORCED and len(only := letters[state.allows(letters)]) == 1:
            text, state = text + alphabet.symbols[only[0]], state.after(int(only[0]))
        return alphabet.starts_of(text)


def _left_over(data: bytes) -> bytes | None:
    """Returns the incomplete character that ends `data`, or None if `data` cannot begin valid UTF-8."""
    try:
        rest = data[codecs.utf_8_decode(data, "strict", False)[1] :]
    except UnicodeDecodeError:
        return None
    # Python waits for the third byte before it refuses a surrogate.
    return None if rest[:1] == b"\xed" and rest[1:2] >= b"\xa0" else rest
