"""Streams that read an answer as it is generated: one for threads, and one for asyncio."""

import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress
from typing import Self

from draftline.decoding.job import Job
from draftline.engine.answer import Answer
from draftline.engine.loop import EngineLoop
from draftline.engine.reply import Reply
from draftline.errors import RunError
from draftline.reporting import Reporter
from draftline.text.detokenizer import Piece

_PATIENCE_SECONDS = 0.5
"""Progress is shown only for a prompt that takes longer than this, and is updated this often."""


class Stream:
    """Yields the answer as text, piece by piece. When that is exhausted, `reply` is the whole of it."""

    def __init__(self, answer: Answer, passes: EngineLoop, reporter: Reporter, owner: object = None) -> None:
        """Nothing is computed until the stream is read. The stream keeps `owner` alive."""
        self.tally = answer.tally
        self._answer, self._passes, self._reporter, self._owner = answer, passes, reporter, owner
        self._reply: Reply | None = None
        self._is_started = self._is_closed = self._is_cut_off = False
        weakref.finalize(self, _abandon, answer.job)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        return next(piece.text for piece in self.pieces() if not piece.thinking)

    def pieces(self) -> Iterator[Piece]:
        """The same stream in more detail, thinking included."""
        while True:
            try:
                if not (piece := self._next_piece()) and not self._is_closed:
                    self._wait()
            except BaseException:
                self.close()
                raise
            if piece:
                yield piece
            elif self._is_closed and not self._is_cut_off:
                return

    @property
    def reply(self) -> Reply:
        if self._reply is None:
            raise RunError("The stream has not ended, so there is no reply: read all of it first.")
        return self._reply

    def close(self) -> None:
        """Stop early. The engine is ready for its next request with or without this."""
        self._is_closed = True
        if not self._answer.has_ended:
            self._passes.cancel(self._answer.job)

    def _cut_off(self) -> None:
        self._is_cut_off = self._reply is None
        self.close()
        self._answer.notify()

    def _next_piece(self) -> Piece | None:
        """Returns the next piece without waiting, or None. After the last piece, it closes the stream."""
        answer = self._answer
        if self._is_cut_off:
            raise RunError("This stream was cut off by a newer request, or by closing: read one at a time.")
        has_ended = answer.has_ended  # Read this before `unread`, or the last pieces could be missed.
        if self._is_closed:
            return None
        while answer.unread:
            if isinstance(piece := answer.unread.popleft(), Piece):  # Tool calls are only in the reply.
                return piece
        if has_ended:
            self._is_closed = True
            self._reply = answer.result()
        elif self._is_started:
            self._passes.wake()
        else:
            self._is_started = True
            self._passes.submit(answer.job)
        return None

    def _wait(self) -> None:
        changed, tally = self._answer.changed, self.tally
        if changed.wait(None if tally.passes else _PATIENCE_SECONDS):
            return
        with self._reporter.progress(
            f"Reading a prompt of {self._answer.job.prompt_length:,} tokens"
        ) as advance:
            while True:
                advance(tally.read, None if tally.unread is None else tally.read + tally.unread)
                if changed.wait(_PATIENCE_SECONDS):
                    return


class AsyncStream:
    """A `Stream` for `async for`. Cancelling the task that waits for it stops the request."""

    def __init__(self, prepare: Callable[[], Stream]) -> None:
        self._prepare = prepare
        self._stream: Stream | None = None
        self._is_closed = False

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
            raise RunError("The stream has not ended, so there is no reply: read all of it first.")
        return self._stream.reply

    def close(self) -> None:
        """Stop early."""
        self._is_closed = True
        if self._stream:
            self._stream.close()
            self._stream._answer.notify()

    async def aclose(self) -> None:
        """Like `close`, for `contextlib.aclosing`."""
        self.close()

    async def _next_piece(self) -> Piece | None:
        import asyncio  # Slow to import, and its users have done so already.

        loop, changed = asyncio.get_running_loop(), asyncio.Event()

        def notify() -> None:
            with suppress(RuntimeError):  # The loop has been closed.
                loop.call_soon_threadsafe(changed.set)

        try:
            if not (self._stream or self._is_closed):  # Slow: it renders a template, and may load a draft.
                self._stream = await asyncio.to_thread(self._prepare)
            while (stream := self._stream) and not self._is_closed:
                stream._answer.notify = notify
                changed.clear()
                if (piece := stream._next_piece()) or stream._is_closed:
                    return piece
                await changed.wait()
        except BaseException:
            self.close()
            raise
        return None


def _abandon(job: Job) -> None:
    """Cancels a discarded stream's job. It takes no lock, as garbage collection can run it at any time."""
    job.cancelled = True
