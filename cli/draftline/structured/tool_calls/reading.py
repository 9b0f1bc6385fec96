"""Takes the tool calls out of a reply as it is written. All else goes on to the text detokenizer."""

import codecs
import hashlib
from collections import deque
from typing import Any, NamedTuple

from draftline.structured.tool_calls.calls import SPACE, Calls, Prose
from draftline.text.detokenizer import Detokenizer, Span


class CallPiece(NamedTuple):
    """Some of a call's arguments, as JSON. A call's first piece has none yet."""

    number: int
    id: str
    name: str
    arguments: str
    is_first: bool = False
    at: int = 0
    """The index, in the reply, of the token that it comes from."""


class CallReader:
    """Separates tool calls from text. Their ids follow from `identity`, so a repeatable reply keeps them."""

    def __init__(self, place: Prose, detokenizer: Detokenizer, identity: object) -> None:
        self._place: Prose | Calls = place
        self._detokenizer, self._identity = detokenizer, identity
        self._held: deque[tuple[bytes | str, int]] = deque()
        self._symbols = ""
        """The symbols of what is held."""
        self._calls: list[list[CallPiece]] = []
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def push(self, piece: bytes | str, at: int) -> list[Span | CallPiece]:
        """`piece` is as for `Detokenizer.push`."""
        found: list[Span | CallPiece] = []
        self._held.append((piece, at))
        for symbol in piece if isinstance(piece, str) else piece.decode("latin-1"):
            self._symbols += symbol
            if isinstance(before := self._place, Prose):
                self._place = before.step(symbol)
                if isinstance(self._place, Calls):
                    found += self._release(before.doubtful + 1)
            elif not self._detokenizer.stopped:
                self._read_call(before, symbol, at, found)
        if isinstance(self._place, Prose):
            found += self._release(self._place.doubtful)
        elif self._calls:
            self._held, self._symbols = deque(), ""
        return found

    def finish(self) -> list[Span]:
        """Returns the text that was held back but began no call. An opening cut off by a limit is dropped."""
        held = self._held if isinstance(self._place, Prose) and not self._detokenizer.stopped else ()
        return [one for piece, at in held for one in self._detokenizer.push(piece, at)]

    @property
    def calls(self) -> list[dict[str, Any]]:
        """The calls, in OpenAI's shape."""
        return [
            {
                "id": pieces[0].id,
                "type": "function",
                "function": {"name": pieces[0].name, "arguments": "".join(one.arguments for one in pieces)},
            }
            for pieces in self._calls
        ]

    def _read_call(self, place: Calls, symbol: str, at: int, found: list[Span | CallPiece]) -> None:
        """Adds to `found`, where the arguments that come from one token make one piece."""
        if not (step := place.step(symbol)):  # A marker in an answer that follows a schema is only text.
            self._place = Prose(place.grammar, "")
            return
        self._place = step.place
        if step.begun:
            number = len(self._calls)
            digest = hashlib.sha256(repr((self._identity, number)).encode()).hexdigest()
            found.append(first := CallPiece(number, f"call_{digest[:24]}", step.begun.name, "", True, at))
            self._calls.append([first])
        if text := self._decoder.decode(step.json.encode("latin-1", "ignore")):
            pieces = self._calls[-1]
            if found and found[-1] is pieces[-1] and len(pieces) > 1:
                text = pieces.pop().arguments + text
                found.pop()
            pieces.append(pieces[0]._replace(arguments=text, is_first=False, at=at))
            found.append(pieces[-1])

    def _release(self, doubtful: int) -> list[Span]:
        """Releases all but the last few symbols. White space before them stays, as a call may follow."""
        count = len(self._symbols[: max(len(self._symbols) - doubtful, 0)].rstrip(SPACE))
        self._symbols, found = self._symbols[count:], []
        while count > 0 and not self._detokenizer.stopped:
            piece, at = self._held.popleft()
            if isinstance(piece, bytes) and len(piece) > count:
                self._held.appendleft((piece[count:], at))
                piece = piece[:count]
            count -= len(piece)
            found += self._detokenizer.push(piece, at)
        return found
