"""The server's routes, and the checks, log line and error handling that every request goes through."""

import asyncio
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from draftline.errors import WorkerError
from draftline.server import limits
from draftline.server.access import Access
from draftline.server.answering import Answering, json_response
from draftline.server.catalog import Served
from draftline.server.problems import RefusedError, refusal_for, stopping
from draftline.server.protocols.chat_completions import ChatCompletion
from draftline.server.protocols.completions import TextCompletion
from draftline.server.protocols.exchange import Exchange, Json
from draftline.server.protocols.fields import Fields
from draftline.server.protocols.messages import AnthropicMessage
from draftline.server.protocols.responses import OpenAiResponse
from draftline.server.service import Service

PROTOCOLS: dict[str, type[Exchange]] = {
    "/chat/completions": ChatCompletion,
    "/completions": TextCompletion,
    "/responses": OpenAiResponse,
    "/messages": AnthropicMessage,
}
_COUNTING = {"/messages/count_tokens": AnthropicMessage, "/responses/input_tokens": OpenAiResponse}
BODY_SECONDS = 60.0
_LEFT = 499
"""What nginx logs for a client that left before its answer."""


@dataclass
class App:
    """An ASGI application. `log` gets a line for each request, which never has its text or its key."""

    service: Service
    access: Access
    log: Callable[[str], None]
    is_overloaded: Callable[[], bool] = bool
    """Whether there are more connections than allowed."""
    lost_worker: WorkerError | None = None
    """Once it is set, no request can be answered, and the server has to end."""
    _started: int = field(default_factory=lambda: int(time.time()))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, began, status = Request(scope, receive), time.monotonic(), _LEFT
        # Clients differ on whether /v1 is part of the address that they are given.
        path = scope["path"].rstrip("/").removeprefix("/v1")
        added: dict[str, str] = {}

        async def sending(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                MutableHeaders(scope=message).update(added)
            await send(message)

        try:
            self.access.check_source(request.headers)
            if origin := request.headers.get("origin"):
                added |= {"access-control-allow-origin": origin, "vary": "origin"}
            response = await self._route(request, path)
            await response(scope, receive, sending)
        except ClientDisconnect:
            pass
        except Exception as error:
            self._on_failure(error)
            if status == _LEFT:
                await _refusal(error, request, path)(scope, receive, sending)
        if path in (*PROTOCOLS, *_COUNTING, "/models"):  # Any other path may be anything, a key included.
            self.service.metrics.responses[f"/v1{path}", status] += 1
            self.log(f"/v1{path} {status} {time.monotonic() - began:.2f} s")

    async def _route(self, request: Request, path: str) -> ASGIApp:
        if self.is_overloaded():
            raise RefusedError(503, "There are too many connections: try again, or raise --max-connections.")
        if request.method == "OPTIONS":  # A browser asks what it may send.
            allowed = {
                "access-control-allow-methods": "GET, POST",
                "access-control-allow-headers": request.headers.get("access-control-request-headers", "*"),
            }
            return Response(None, 204, allowed)
        owner = "" if path == "/health" else self.access.check_key(request.headers)
        match request.method, path:
            case "POST", _ if path in PROTOCOLS:
                exchange, model = await self._exchange(PROTOCOLS[path], request)
                exchange.owner = owner
                return Answering(exchange, model, self.service, self._on_failure)
            case "POST", _ if path in _COUNTING:
                return await self._count_tokens(*await self._exchange(_COUNTING[path], request))
            case "GET" | "HEAD", "/models":  # In a shape that both OpenAI's and Anthropic's clients accept.
                listed = [*map(self._about, await self.service.in_thread(self.service.models))]
                paging = {"has_more": False, "first_id": listed[0]["id"], "last_id": listed[-1]["id"]}
                return json_response({"object": "list", "data": listed, **paging})
            case "GET" | "HEAD", _ if path.startswith("/models/"):
                find = partial(self.service.model_named, path.removeprefix("/models/"))
                return json_response(self._about(await self.service.in_thread(find)))
            case "GET" | "HEAD", "/health":
                if self.service.is_stopping:
                    raise stopping()
                return json_response({"status": "ok"})
            case "GET" | "HEAD", "/metrics":
                self.service.record_ended()
                text = self.service.metrics.text(*self.service.counts)
                return Response(text, media_type="text/plain; version=0.0.4")
        routes = ", ".join(f"/v1{path}" for path in PROTOCOLS)
        status = 405 if path in (*PROTOCOLS, *_COUNTING, "/models", "/health", "/metrics") else 404
        raise RefusedError(status, f"There is no such route: POST to {routes}, or GET /v1/models.")

    def _on_failure(self, error: Exception) -> None:
        """A bug is logged without its message, which might quote a prompt."""
        if isinstance(error, WorkerError):
            self.lost_worker = error
        if refusal_for(error).status == 500:
            frames = "".join(traceback.format_tb(error.__traceback__))
            self.log(f"draftline has a bug ({type(error).__name__}): report this.\n{frames}")

    async def _count_tokens(self, exchange: Exchange, model: Served) -> Response:
        count = await self.service.count_tokens(exchange, model)
        kind = {"object": "response.input_tokens"} if isinstance(exchange, OpenAiResponse) else {}
        return json_response({"input_tokens": count, **kind})

    async def _exchange(self, protocol: type[Exchange], request: Request) -> tuple[Exchange, Served]:
        def read(body: bytes) -> tuple[Exchange, Served]:
            limits.check_values(body)
            fields = Fields.parsed(body)
            model = self.service.model_named(fields.any("model"))
            found = protocol(fields, model.name)
            limits.check_text(found.prompts, found.options, found.choices, model.context_size)
            return found, model

        try:
            body = await asyncio.wait_for(_body(request), BODY_SECONDS)
            return await self.service.in_thread(partial(read, body))
        except TimeoutError:
            raise RefusedError(
                408, f"The body did not arrive within {BODY_SECONDS:g} s: send it again."
            ) from None
        except RecursionError:
            raise RefusedError(400, "The body is nested too deeply: flatten it.") from None

    def _about(self, model: Served) -> Json:
        name, size = model.name, model.context_size
        created_at = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime(self._started))
        return {
            "id": name,
            "object": "model",
            "created": self._started,
            "owned_by": "draftline",
            "type": "model",
            "display_name": name,
            "created_at": created_at,
            "lifecycle": "active",
            "max_model_len": size,
            "max_input_tokens": size,
        }


def _refusal(error: Exception, request: Request, path: str) -> Response:
    refusal = refusal_for(error)
    is_anthropic = "/messages" in path or "anthropic-version" in request.headers
    body = refusal.for_anthropic() if is_anthropic else refusal.for_openai()
    return json_response(body, refusal.status, refusal.headers)


async def _body(request: Request) -> bytes:
    limits.check_bytes(int(request.headers.get("content-length", 0)))
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        limits.check_bytes(len(body))
    return bytes(body)
