"""Turns token bytes into text to show: whole characters, no stop strings, and thinking set apart."""

import codecs
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, NamedTuple

from draftline.text.reasoning import Format

_LONGEST_HEADER = 80

_Part = tuple[str, Literal["answer", "thinking", "markup"]]
_Place = Literal["start", "opened", "thinking", "closed", "answer"]


class Span(NamedTuple):
    """Some text of a reply."""

    text: str
    at: int
    """The index, in the reply, of the token that it comes from."""
    thinking: bool = False


class _Share(NamedTuple):
    """One token's share of the held text."""

    length: int
    at: int
    is_mark: bool


class Detokenizer:
    """Holds back an unfinished character, and any ending that may yet become a stop string or a marker.

    The reply may start with reasoning in any of the `formats`. `opened` is the format whose reasoning the
    prompt has already opened, and `skipped` the one whose reasoning it has skipped. Stop strings apply only
    to the answer. `names` gives the user's spelling of each stop string that has a control token's mark.
    """

    def __init__(
        self,
        stops: Sequence[str] = (),
        formats: Sequence[Format] = (),
        opened: Format | None = None,
        skipped: Format | None = None,
        names: Mapping[str, str] | None = None,
    ) -> None:
        self.stopped = ""
        """The stop string that has ended the answer."""
        self._stops, self._formats, self._format = stops, formats, opened or skipped
        self._names = names or {}
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._place: _Place = "opened" if opened else "start" if formats else "answer"
        self._held = ""
        self._shares: deque[_Share] = deque()

    def push(self, piece: bytes | str, at: int = 0) -> list[Span]:
        """Returns the text that this token makes final. A `str` is a control token's mark, never shown."""
        text = piece if isinstance(piece, str) else self._decoder.decode(piece)
        self._shares.append(_Share(len(text), at, isinstance(piece, str)))
        self._held += text
        return [one for part in self._parts() for one in self._release(part)]

    @property
    def is_thinking(self) -> bool:
        return self._place in ("opened", "thinking")

    def finish(self) -> list[Span]:
        """Returns the text still held back at the end. Half a character or half a header is dropped."""
        headers = tuple(one.header_opens for one in self._formats if one.header_opens)
        if self._place == "closed" or (self._place == "start" and self._held.lstrip().startswith(headers)):
            return []
        if self._place == "start":
            self._place = "answer"
        pieces = self.push(b"") if not self.stopped else []
        rest: _Part = self._held, "thinking" if self._place == "thinking" else "answer"
        return pieces if self.stopped else [*pieces, *self._release(rest)]

    def _parts(self) -> Iterator[_Part]:
        """Yields the parts of the held text that are final. The caller must release each before the next."""
        before = None
        while not self.stopped and before != (self._place, self._held):  # Until a step changes nothing.
            before = self._place, self._held
            if self._place == "opened":
                yield self._space()
                self._place = "thinking" if self._held else "opened"
            elif self._place == "thinking":
                yield from self._thinking()
            elif self._place == "answer":
                yield from self._answer()
            else:
                yield from self._between()

    def _between(self) -> Iterator[_Part]:
        """Read the markers at the start of the reply or after a message, which say what comes next."""
        formats = self._formats
        if self._place == "closed":
            yield self._space()
            formats = [self._format] if self._format and self._format.next_message else []
        text, may_come = self._held.lstrip(), False
        for one in formats:
            in_header = bool(one.header_opens) and text.startswith(one.header_opens)
            ways: list[tuple[bool, str, _Place]] = [
                (text.startswith(one.opens), one.opens, "opened"),
                (in_header and one.header_closes in text[:_LONGEST_HEADER], one.header_closes, "answer"),
                (self._place == "closed" and text.startswith(one.next_message), one.next_message, "closed"),
            ]
            for is_there, last, place in ways:
                if is_there:
                    self._format, self._place = one, place
                    yield self._through(last)
                    return
            may_come |= one.opens.startswith(text) or (in_header and len(text) < _LONGEST_HEADER)
            may_come |= self._place == "closed" and one.next_message.startswith(text)
        if text and not may_come:
            self._place = "answer"

    def _thinking(self) -> Iterator[_Part]:
        assert self._format
        closes = self._format.closes
        yield self._held[: _first_mark_at(self._held, [closes])].rstrip(), "thinking"
        if closes in self._held:
            yield self._through(closes)
            self._place = "closed"

    def _answer(self) -> Iterator[_Part]:
        own = self._format
        places: dict[str, _Place] = {own.closes: "closed"} if own and own.next_message else {}
        if own and own.reopens:
            places[own.reopens] = "opened"
        marks = [*self._stops, *places]
        hits = [(at, mark) for mark in marks if (at := self._held.find(mark)) >= 0]
        at, mark = min(hits) if hits else (_first_mark_at(self._held, marks), None)
        yield self._held[:at], "answer"
        if mark and mark in self._stops:
            self.stopped = self._names.get(mark, mark)
        elif mark:
            yield self._through(mark)
            self._place = places[mark]

    def _space(self) -> _Part:
        return self._held.removesuffix(self._held.lstrip()), "markup"

    def _through(self, marker: str) -> _Part:
        return self._held[: self._held.index(marker) + len(marker)], "markup"

    def _release(self, part: _Part) -> Iterator[Span]:
        text, kind = part
        self._held = self._held[len(text) :]
        while text:
            length, at, is_mark = share = self._shares.popleft()
            if length > len(text):
                self._shares.appendleft(share._replace(length=length - len(text)))
            if length and kind != "markup" and not is_mark:
                yield Span(text[:length], at, kind == "thinking")
            text = text[length:]


def answer_in(reply: str, written_in: Format) -> str:
    """Returns a whole reply without its reasoning."""
    detokenizer = Detokenizer((), [written_in], skipped=written_in)
    pieces = [*detokenizer.push(reply.encode()), *detokenizer.finish()]
    return "".join(piece.text for piece in pieces if not piece.thinking)


def _first_mark_at(text: str, marks: Sequence[str]) -> int:
    """Returns where the first whole or unfinished mark starts, or the text's length if there is none."""
    starts = (
        at for at in range(len(text)) if any(mark.startswith(text[at : at + len(mark)]) for mark in marks)
    )
    return next(starts, len(text))
