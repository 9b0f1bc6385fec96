"""Reads an answer from the background process, and goes on with it here if that process is lost."""

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from draftline.engine.reply import Piece, Reply
from draftline.errors import RunError
from draftline.storage.sockets import LostError

if TYPE_CHECKING:
    from draftline.engine.stream import Stream
    from draftline.warm.client import Client


class WarmStream:
    """A `Stream` from the background process. If that is lost, `again` writes the same answer here."""

    def __init__(self, client: "Client", again: "Callable[[], Stream]") -> None:
        self._client, self._again = client, again
        self._reply: Reply | None = None
        self._own: Stream | None = None
        self._loss: LostError | None = None

    @property
    def reply(self) -> Reply:
        reply = self._own.reply if self._own else self._reply
        assert reply
        return reply

    def pieces(self) -> Iterator[Piece]:
        given: list[str] = []
        try:
            for kind, content in self._client.messages():
                if kind == "piece":
                    given.append(content.text)
                    yield content
                else:
                    self._reply = content
        except LostError as error:
            self._loss = error
        if self._loss:
            self._own = self._again()
            yield from _after("".join(given), self._own.pieces())

    def close(self) -> None:
        if self._own:
            self._own.close()
        elif not self._reply:
            self._client.cancel()
        if self._loss:  # Only now, or it would stand in the middle of the answer.
            self._client.note_loss(self._loss)


def _after(given: str, pieces: Iterator[Piece]) -> Iterator[Piece]:
    """Yields what comes after the text that has been given already."""
    for piece in pieces:
        if not (given.startswith(piece.text) or piece.text.startswith(given)):
            break
        if rest := piece.text[len(given) :]:
            yield piece._replace(text=rest)
        given = given[len(piece.text) :]
    if given:
        raise RunError(
            "The background process was lost, and this answer cannot be repeated exactly: ask again."
        )
