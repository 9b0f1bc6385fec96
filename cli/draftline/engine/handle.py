"""A caller's handle on a submitted request: iterate over it, await it, wait for it, or cancel it."""

from collections.abc import AsyncIterator, Callable, Generator, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING, Any

from draftline.engine.loop import EngineLoop
from draftline.engine.notes import Notes
from draftline.engine.output import Output
from draftline.engine.reply import Piece, Reply
from draftline.errors import RunError
from draftline.text.detokenizer import Span

if TYPE_CHECKING:
    from draftline.structured.tool_calls.reading import CallPiece

_PROGRESS_SECONDS = 0.5
"""Progress is shown only for a prompt that takes longer than this, and is updated this often."""


class Handle:
    """Any thread may wait for it or cancel it, but only one at a time may read its pieces.

    If a wait is interrupted, by Ctrl-C or by cancelling its task, the request stops.
    """

    def __init__(self, output: Output, loop: EngineLoop, notes: Notes, engine: object = None) -> None:
        self.output = output
        """The answer so far, with its counts and log probabilities."""
        self._loop, self._notes = loop, notes
        self._engine = engine  # It must outlive its requests.
        self._is_cancelled = False

    def done(self) -> bool:
        """Whether the request has ended: finished, failed or cancelled."""
        return self.output.has_ended

    def wait(self, timeout: float | None = None) -> bool:
        """Block until the request ends, or for `timeout` seconds. Returns `done()`."""
        return self._block(timeout, for_piece=False)

    def result(self, timeout: float | None = None) -> Reply:
        """Wait for the reply. Raises the request's error, or `TimeoutError` while it is still running."""
        if timeout is None:
            self._block_showing_progress(for_piece=False)
        elif not self.wait(timeout):
            raise TimeoutError(f"The request has not ended within {timeout:g} s, and goes on.")
        self._notes.flush()
        if isinstance(outcome := self.output.outcome, Reply):
            return outcome
        cause = "was cancelled" if self._is_cancelled else "was stopped by closing its engine"
        raise outcome or RunError(f"This request {cause} before its end.")

    def cancel(self) -> None:
        """Stop the request. Iteration then ends, and `result` raises unless the reply was already whole."""
        self._is_cancelled = True
        if not self.done():
            self._loop.cancel(self.output.job)
            self.output.notify_readers()

    def __await__(self) -> Generator[Any, None, Reply]:
        yield from self._changed(for_piece=False).__await__()
        return self.result()

    def __iter__(self) -> Iterator[str]:
        return (piece.text for piece in self.pieces() if not piece.thinking)

    def __aiter__(self) -> AsyncIterator[str]:
        return (piece.text async for piece in self.apieces() if not piece.thinking)

    def pieces(self) -> Iterator[Piece]:
        """The unread pieces as they are written, thinking included."""
        while (piece := self._next_piece()) or self._may_have_more():
            if piece:
                yield piece
            else:
                self._block_showing_progress(for_piece=True)

    async def apieces(self) -> AsyncIterator[Piece]:
        """`pieces` for asyncio."""
        while (piece := self._next_piece()) or self._may_have_more():
            if piece:
                yield piece
            else:
                await self._changed(for_piece=True)

    def poll(self) -> "Span | CallPiece | None":
        """Take the next unread text or part of a tool call, without waiting."""
        output = self.output
        if output.taken == len(output.parts):
            return None
        output.taken += 1
        if output.most_unread and output.taken == len(output.parts) and not self.done():
            self._loop.wake()
        return output.parts[output.taken - 1]

    def watch(self, callback: Callable[[], object], *, pieces: bool = False) -> None:
        """Have `callback` called at the end, and with `pieces` after each new one. It must not block.

        The engine's thread calls it, or this one if the request has ended. It may be called once too often.
        """
        self.output.watchers[callback] = pieces
        if self._is_ready(for_piece=pieces):
            callback()
        if self.done():
            self.output.watchers.pop(callback, None)

    def _next_piece(self) -> Piece | None:
        while not self._is_cancelled and (part := self.poll()):
            if isinstance(part, Span):  # Tool calls are only in the reply.
                return Piece(part.text, self.output.tokens[part.at].source, part.thinking)
        return None

    def _may_have_more(self) -> bool:
        """Raises the request's error once everything before it has been read."""
        if self._is_cancelled:
            return False
        if self.done() and self.output.taken == len(self.output.parts):
            self.result()
            return False
        return True

    def _is_ready(self, *, for_piece: bool) -> bool:
        output = self.output
        return self.done() or (for_piece and (output.taken < len(output.parts) or self._is_cancelled))

    @contextmanager
    def _waiting(self, wake: Callable[[], object], *, for_piece: bool) -> Iterator[None]:
        try:
            self.watch(wake, pieces=for_piece)
            yield
        except BaseException:
            self.cancel()
            raise
        finally:
            self.output.watchers.pop(wake, None)

    def _block(self, seconds: float | None, *, for_piece: bool) -> bool:
        # Not threading.Event, which is written in Python: Ctrl-C inside it can leave its lock held for ever.
        woken: SimpleQueue[None] = SimpleQueue()
        with self._waiting(partial(woken.put, None), for_piece=for_piece), suppress(Empty):
            self._loop.check_process(self.output.job)
            woken.get(timeout=seconds and min(max(seconds, 0), 10**9))
        return self._is_ready(for_piece=for_piece)

    def _block_showing_progress(self, *, for_piece: bool) -> None:
        tally = self.output.tally
        if not (tally.passes or self._block(_PROGRESS_SECONDS, for_piece=for_piece) or tally.passes):
            label = f"Reading a prompt of {self.output.job.prompt_length:,} tokens"
            with self._notes.progress(label) as advance:
                while not (tally.passes or self._is_ready(for_piece=for_piece)):
                    advance(tally.read, None if tally.unread is None else tally.read + tally.unread)
                    self._block(_PROGRESS_SECONDS, for_piece=for_piece)
        self._block(None, for_piece=for_piece)

    async def _changed(self, *, for_piece: bool) -> None:
        import asyncio  # Slow to import, and its users have done so already.

        loop, changed = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with suppress(RuntimeError):  # The event loop has been closed.
                loop.call_soon_threadsafe(changed.set)

        with self._waiting(wake, for_piece=for_piece):
            self._loop.check_process(self.output.job)
            await changed.wait()
