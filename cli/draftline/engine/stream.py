"""Iterators over a request that keep pace with their reader, and stop the request when they are dropped."""

import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from typing import Self

from draftline.engine.handle import Handle
from draftline.engine.reply import Piece, Reply
from draftline.errors import RunError

_MOST_UNREAD = 64
_NO_REPLY = "The stream has not ended, so there is no reply: read all of it first."


class Stream:
    """Yields the answer as text, piece by piece. When that is exhausted, `reply` is the whole of it."""

    def __init__(self, handle: Handle) -> None:
        self._handle = handle
        handle.output.most_unread = _MOST_UNREAD
        # Garbage collection can run this at any time, so it only sets a flag, and takes no lock.
        weakref.finalize(self, setattr, handle.output.job, "cancelled", True)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        return next(iter(self._handle))

    def pieces(self) -> Iterator[Piece]:
        """The same stream in more detail, thinking included."""
        yield from self._handle.pieces()

    @property
    def reply(self) -> Reply:
        output = self._handle.output
        if not isinstance(output.outcome, Reply) or output.taken < len(output.parts):
            raise RunError(_NO_REPLY)
        return output.outcome

    def close(self) -> None:
        """Stop early."""
        self._handle.cancel()


class AsyncStream:
    """A `Stream` for `async for`. Cancelling the task that waits for it stops the request."""

    def __init__(self, submit: Callable[[], Stream]) -> None:
        self._submit = submit
        self._stream: Stream | None = None
        self._is_closed = False
        self._pieces: AsyncIterator[Piece] | None = None

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        while piece := await self._next_piece():
            if not piece.thinking:
                return piece.text
        raise StopAsyncIteration

    async def pieces(self) -> AsyncIterator[Piece]:
        """The same stream in more detail, thinking included."""
        while piece := await self._next_piece():
            yield piece

    @property
    def reply(self) -> Reply:
        if self._stream is None:
            raise RunError(_NO_REPLY)
        return self._stream.reply

    def close(self) -> None:
        """Stop early."""
        self._is_closed = True
        if self._stream:
            self._stream.close()

    async def aclose(self) -> None:
        """Like `close`, for `contextlib.aclosing`."""
        self.close()

    async def _next_piece(self) -> Piece | None:
        import asyncio  # Slow to import, and its users have done so already.

        try:
            if not (self._pieces or self._is_closed):  # Slow: it renders a template, and may load a draft.
                await asyncio.to_thread(self._start)
            return await anext(self._pieces, None) if self._pieces else None
        except BaseException:
            self.close()
            raise

    def _start(self) -> None:
        self._stream = self._submit()
        self._pieces = self._stream._handle.apieces()
        if self._is_closed:
            self._stream.close()
