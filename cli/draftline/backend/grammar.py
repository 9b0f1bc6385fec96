"""Wraps llama.cpp's grammars as immutable states."""

import codecs
import ctypes
import weakref

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from draftline.backend import library
from draftline.backend.vocabulary import Vocabulary
from draftline.decoding.constraint import Forced
from draftline.errors import InputError
from draftline.structured.gbnf import flaw, mended, named_tokens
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
        self._latest: tuple[str, State] | None = None
        self.whole = np.array([_left_over(piece) == b"" for piece in self.pieces])

    def start(self, gbnf: str, subject: str) -> "State":
        """Returns the grammar's initial state. Error messages call the grammar `subject`."""
        if not ((latest := self._latest) and latest[0] == gbnf):
            self._latest = latest = gbnf, self._parse(gbnf, subject)
        return latest[1]

    def _parse(self, gbnf: str, subject: str) -> "State":
        usable = self._usable_in(gbnf, subject)
        for text in dict.fromkeys([gbnf, mended(gbnf)]):
            library.take_error()
            with library.captured_stderr() as printed:
                sampler = llama_cpp.llama_sampler_init_grammar(self.vocabulary.handle, text.encode(), b"root")
            if sampler:
                return State(self, usable, sampler, b"")
        reason = flaw(text, printed[0].partition("grammar: ")[2]) or library.take_error()
        raise InputError(f"{subject} is not a usable grammar ({reason.strip()}): correct it.")

    def _usable_in(self, gbnf: str, subject: str) -> NDArray[np.bool_]:
        """Returns a mask of the usable tokens. A control token is usable only if the grammar names it."""
        usable, vocabulary = self.usable.copy(), self.vocabulary
        for line, name in named_tokens(gbnf):
            is_number = name.startswith("<[") and name[2:-2].isdecimal()
            token = int(name[2:-2][:12]) if is_number else vocabulary.control_tokens.get(name)
            if token is not None and (token >= vocabulary.size or token in vocabulary.end_tokens):
                cause = "ends a reply by itself" if token < vocabulary.size else "is no token of this model"
                raise InputError(
                    f"{subject} is not a usable grammar (line {line}: {name[:40]} {cause}): remove it."
                )
            if token is not None:
                usable[token] = True
        return usable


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
