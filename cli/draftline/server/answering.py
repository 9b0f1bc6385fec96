"""Answer one request over HTTP, whole or as server-sent events, for as long as its client is there."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Iterable, Mapping

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from draftline.engine.reply import Reply
from draftline.server.problems import refusal_for
from draftline.server.protocols.exchange import Exchange, Json
from draftline.server.service import Order

PING_SECONDS = 10.0
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # Or nginx would hold the events back.
]


def json_response(value: Json, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    """Returns a JSON response in ASCII, since an error may quote half of a surrogate pair."""
    return Response(json.dumps(value), status, headers, "application/json")


class Answering(Response):
    """Sends the answer to one request. An error before the first byte is raised, to get its own status."""

    def __init__(self, exchange: Exchange, order: Order, on_failure: Callable[[Exception], None]) -> None:
        self._exchange, self._order, self._on_failure = exchange, order, on_failure

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await _unless_gone(self._answer(scope, receive, send), receive)
        finally:
            self._order.cancel()

    async def _answer(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self._order.start()
        if self._exchange.is_streamed:
            await self._stream(send)
        else:
            await json_response(self._exchange.whole(await self._order.replies()))(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        exchange = self._exchange
        replies: dict[int, Reply] = {}

        async def write(events: Iterable[Json | str | None], *, is_last: bool = False) -> None:
            body = "".join(map(exchange.encoded, events)).encode()
            await send({"type": "http.response.body", "body": body, "more_body": not is_last})

        await send({"type": "http.response.start", "status": 200, "headers": [*_STREAM_HEADERS]})
        await write(exchange.opening())
        try:
            async for events in self._order.events(PING_SECONDS):
                written: list[Json] = []
                for choice, event in events:
                    if isinstance(event, Reply):
                        replies[choice] = event
                    written += (
                        exchange.on_end(choice, event)
                        if isinstance(event, Reply)
                        else exchange.on_piece(choice, event)
                    )
                await write(written if events else [exchange.ping()])
            await write(exchange.closing([replies[choice] for choice in sorted(replies)]), is_last=True)
        except Exception as error:
            self._on_failure(error)
            await write([exchange.failure(refusal_for(error))], is_last=True)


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
