"""Set up how one request's reply is read: where its reasoning ends, what stops it, and what it may be."""

from collections.abc import Sequence
from functools import cached_property

from draftline.backend.grammar import Grammars
from draftline.backend.vocabulary import Vocabulary
from draftline.decoding.constraint import Constraint
from draftline.decoding.reasoning_first import encoded, reasoning_first
from draftline.request import Request
from draftline.text.reasoning import FORMATS, Format, Marks, mark_of
from draftline.text.streaming import TextStreamer

_PROMPT_TAIL = 32
"""Tokens that hold any opening marker, even if it is spelt letter by letter."""


class ReplyReader:
    """For one vocabulary."""

    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self._marks = Marks(vocabulary.control_tokens, (text for one in FORMATS.values() for text in one))

    @cached_property
    def grammars(self) -> Grammars:
        return Grammars(self._vocabulary)

    def start(
        self, request: Request, prompt: Sequence[int], reasoning: Format | None
    ) -> tuple[TextStreamer, frozenset[int], Constraint | None]:
        """The streamer, the control tokens that it looks for, and any constraint.

        `reasoning` is the format that may come before an answer in a grammar. Without a grammar, any may.
        """
        settings = request.settings
        plain = [reasoning] if reasoning else []
        plain = plain if request.grammar or settings.raw else [*FORMATS.values()]
        formats = [self._marks.in_format(one) for one in plain]
        tail = b"".join(map(self._text_of, prompt[-_PROMPT_TAIL:])).rstrip()
        opened = next((one for one in formats if tail.endswith(encoded(one.opens))), None)
        skipped = next((one for one in formats if one.skip and tail.endswith(encoded(one.skip))), None)

        # A stop string that names a control token stops at that token, and at the same text.
        in_stops = Marks(self._vocabulary.control_tokens if settings.stop else {}, settings.stop)
        stops = [*dict.fromkeys([*settings.stop, *map(in_stops.in_text, settings.stop)])]
        marked = in_stops.tokens | (self._marks.tokens if formats else frozenset())

        constraint = None
        if request.grammar:
            answer, ends = self.grammars.start(*request.grammar), self._vocabulary.end_tokens
            start = (
                reasoning_first(answer, formats[0], self._text_of, ends, is_open=bool(opened))
                if formats
                else answer
            )
            constraint = Constraint(start, len(prompt))
        return TextStreamer(stops, formats, opened, skipped), marked, constraint

    def _text_of(self, token: int) -> bytes:
        if token in self._marks.tokens:
            return encoded(mark_of(token))
        return self._vocabulary.piece(token) if token < self._vocabulary.size else b""
