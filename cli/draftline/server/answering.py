"""Answers one request over HTTP, whole or as server-sent events, for as long as its client is there."""

import asyncio
import json
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Mapping
from contextlib import suppress

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from draftline.engine.handle import Handle
from draftline.engine.reply import Reply
from draftline.errors import TooLongError
from draftline.server.catalog import Served
from draftline.server.problems import refusal_for, stopping
from draftline.server.protocols.exchange import Exchange, Json
from draftline.server.service import Service

PING_SECONDS = 10.0
_STREAM_HEADERS = [
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx would hold the events back.
]


def json_response(value: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """Returns a JSON response in ASCII, since an error may quote half of a surrogate pair."""
    return Response(json.dumps(value), status, headers, "application/json")


class Answering:
    """Sends the answer to one request. An error before the first byte is raised, to get its own status."""

    def __init__(
        self, exchange: Exchange, model: Served, service: Service, on_failure: Callable[[Exception], None]
    ) -> None:
        self._exchange, self._model, self._service, self._on_failure = exchange, model, service, on_failure

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = self._exchange
        try:
            async with self._service.submitted(exchange, self._model) as handles:
                exchange.outputs = [handle.output for handle in handles]
                work = (
                    self._stream(handles, send)
                    if exchange.is_streamed
                    else self._whole(handles, scope, receive, send)
                )
                await _unless_gone(work, receive)
        except TooLongError as error:
            if not (exchange.is_streamed and exchange.streams_overflow):
                raise
            events = map(exchange.encoded, [*exchange.opening(), exchange.failure(refusal_for(error))])
            await Response("".join(events), media_type=exchange.stream_type)(scope, receive, send)

    @property
    def reuse(self) -> str:
        """Says for the log how much of the first prompt was in the cache, once it has been read."""
        if not (outputs := self._exchange.outputs) or not (tally := outputs[0].tally).passes:
            return ""
        length = outputs[0].job.prompt_length
        where = "" if tally.differs_at is None else f", first difference at token {tally.differs_at:,}"
        return f", {max(length - tally.read, 0):,} of {length:,} prompt tokens reused{where}"

    async def _whole(self, handles: list[Handle], scope: Scope, receive: Receive, send: Send) -> None:
        async for _ in _changes(handles, pieces=False):
            pass
        replies = [*map(_reply, handles)]
        response = await self._service.in_thread(lambda: json_response(self._exchange.whole(replies)))
        await response(scope, receive, send)

    async def _stream(self, handles: list[Handle], send: Send) -> None:
        exchange, unfinished, clock = (
            self._exchange,
            dict(enumerate(handles)),
            asyncio.get_running_loop().time,
        )
        ping_at = clock() + PING_SECONDS

        async def write(events: Iterable[Json | str | None], *, is_last: bool = False) -> None:
            def encode() -> bytes:
                return "".join(map(exchange.encoded, events)).encode()

            nonlocal ping_at
            # Log probabilities can run to megabytes. Anything else is encoded sooner than a thread wakes.
            body = await self._service.in_thread(encode) if "logprobs" in exchange.options else encode()
            if body or is_last:
                await send({"type": "http.response.body", "body": body, "more_body": not is_last})
                ping_at = clock() + PING_SECONDS

        def news() -> Iterator[Json]:
            for choice, handle in [*unfinished.items()]:
                has_ended = handle.done()  # Asked first, as the last pieces come before the end.
                for piece in iter(handle.poll, None):
                    yield from exchange.on_piece(choice, piece)
                if has_ended:
                    yield from exchange.on_end(choice, _reply(unfinished.pop(choice)))

        headers = [(b"content-type", exchange.stream_type.encode()), *_STREAM_HEADERS]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await write(exchange.opening())
        try:
            async for _ in _changes(handles, pieces=True):
                await write(news())
                if clock() >= ping_at:
                    await write([exchange.ping()])
            await write(exchange.closing([*map(_reply, handles)]), is_last=True)
        except Exception as error:
            self._on_failure(error)
            await write([exchange.failure(refusal_for(error))], is_last=True)


async def _changes(handles: list[Handle], *, pieces: bool) -> AsyncIterator[None]:
    """Yields whenever an answer may have gone on or a ping may be due, and once after all have ended."""
    loop, changed = asyncio.get_running_loop(), asyncio.Event()

    def wake() -> None:
        if not changed.is_set():
            with suppress(RuntimeError):  # The event loop has been closed.
                loop.call_soon_threadsafe(changed.set)

    for handle in handles:
        handle.watch(wake, pieces=pieces)
    while not all(handle.done() for handle in handles):
        with suppress(TimeoutError):
            async with asyncio.timeout(PING_SECONDS / 10):
                await changed.wait()
        changed.clear()
        yield
    yield


def _reply(handle: Handle) -> Reply:
    """Returns the reply of an answer that has ended. While its client is there, only stopping cancels one."""
    if handle.output.outcome is None:
        raise stopping()
    return handle.result()


async def _unless_gone(work: Awaitable[None], receive: Receive) -> None:
    async def wait_for_leaving() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(wait_for_leaving())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            working.result()
    finally:
        working.cancel()
        leaving.cancel()
