"""From token bytes to text that can be shown: whole characters, nothing of a stop string, thinking apart."""

import codecs
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

THINK, END_THINK = "<think>", "</think>"

_Part = tuple[str, Literal["answer", "thinking", "markup"]]


class Piece(NamedTuple):
    """Some text of a reply."""

    text: str
    source: str | None
    """The drafter that foresaw it, if one did."""
    thinking: bool = False


class TextStreamer:
    """Holds back an unfinished character, and any ending that may yet become a stop string or a tag.

    Only the answer can meet a stop string. `thinking` says whether the reply starts inside a thinking block;
    with None, tags are just text.
    """

    def __init__(self, stops: Sequence[str] = (), thinking: bool | None = None) -> None:
        self.stopped = False
        self._stops = stops
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._place = {None: "answer", False: "start", True: "opened"}[thinking]
        self._held = ""
        self._tokens: deque[tuple[int, str | None]] = deque()
        """The length and the source of each token's share of the held text."""

    def push(self, piece: bytes, source: str | None = None) -> list[Piece]:
        """The text that this token makes final."""
        text = self._decoder.decode(piece)
        self._tokens.append((len(text), source))
        self._held += text
        return [one for part in self._parts() for one in self._release(part)]

    def finish(self) -> list[Piece]:
        """What was held back in vain. Half a character, cut off by a token limit, is not text."""
        if self._place == "start":
            self._place = "answer"
        pieces = self.push(b"") if not self.stopped else []
        rest: _Part = self._held, "thinking" if self._place == "thinking" else "answer"
        return pieces if self.stopped else [*pieces, *self._release(rest)]

    def _parts(self) -> Iterator[_Part]:
        """Each is taken off the held text before the next is looked for."""
        if self._place == "start":
            if self._held.lstrip().startswith(THINK):
                yield self._held[: self._held.index(THINK) + len(THINK)], "markup"
                self._place = "opened"
            elif not THINK.startswith(self._held.lstrip()):
                self._place = "answer"
        yield from self._skip_space("opened", "thinking")
        if self._place == "thinking":
            yield self._held[: _before(self._held, [END_THINK])].rstrip(), "thinking"
            if END_THINK in self._held:
                yield self._held[: self._held.index(END_THINK) + len(END_THINK)], "markup"
                self._place = "closed"
        yield from self._skip_space("closed", "answer")
        if self._place == "answer":
            hits = [at for stop in self._stops if (at := self._held.find(stop)) >= 0]
            self.stopped = bool(hits)
            yield self._held[: min(hits) if hits else _before(self._held, self._stops)], "answer"

    def _skip_space(self, place: str, following: str) -> Iterator[_Part]:
        if self._place == place:
            yield self._held.removesuffix(self._held.lstrip()), "markup"
            self._place = following if self._held else place

    def _release(self, part: _Part) -> Iterator[Piece]:
        text, kind = part
        self._held = self._held[len(text) :]
        while text:
            length, source = self._tokens.popleft()
            if length > len(text):
                self._tokens.appendleft((length - len(text), source))
            if length and kind != "markup":
                yield Piece(text[:length], source, kind == "thinking")
            text = text[length:]


def _before(text: str, marks: Sequence[str]) -> int:
    """Where the first mark starts, or may yet."""
    starts = (
        at for at in range(len(text)) if any(mark.startswith(text[at : at + len(mark)]) for mark in marks)
    )
    return next(starts, len(text))
