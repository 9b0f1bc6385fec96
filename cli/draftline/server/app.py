"""The server's routes, and the checks, log line and error handling that every request goes through."""

import asyncio
import time
import traceback
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial

from starlette.datastructures import Headers, MutableHeaders
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route, Router
from starlette.types import Message, Receive, Scope, Send

from draftline.errors import WorkerError
from draftline.server import limits
from draftline.server.access import Access
from draftline.server.answering import Answering, json_response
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

    def __post_init__(self) -> None:
        posted: dict[str, Callable[[Request], Awaitable[Response]]] = {
            **{path: partial(self._answer, protocol) for path, protocol in PROTOCOLS.items()},
            "/messages/count_tokens": partial(self._count_tokens, AnthropicMessage),
            "/responses/input_tokens": partial(self._count_tokens, OpenAiResponse),
        }
        asked = {
            "/models": self._models,
            "/models/{name:path}": self._model,
            "/health": self._health,
            "/metrics": self._metrics,
        }
        # Clients differ on whether /v1 is part of the address that they are given.
        routes = [
            Route(prefix + path, endpoint, methods=[method], name=path)
            for prefix in ("/v1", "")
            for method, endpoints in (("POST", posted), ("GET", asked))
            for path, endpoint in endpoints.items()
        ]
        self._router = Router(routes, redirect_slashes=False)
        self._paths = {f"/v1{path}" for path in (*posted, "/models")}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers, began, status = Headers(scope=scope), time.monotonic(), _LEFT
        scope["app"], scope["path"] = self, scope["path"].rstrip("/")
        added: dict[str, str] = {}

        async def sending(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                MutableHeaders(scope=message).update(added)
            await send(message)

        try:
            self.access.check_source(headers)
            if origin := headers.get("origin"):
                added |= {"access-control-allow-origin": origin, "vary": "origin"}
            await self._route(scope, headers, receive, sending)
        except ClientDisconnect:
            pass
        except Exception as error:
            self._on_failure(error)
            if status == _LEFT:
                await self._refusal(error, scope, headers)(scope, receive, sending)
        # Any other path may be anything, a key included.
        if (path := "/v1" + scope["path"].removeprefix("/v1")) in self._paths:
            self.service.metrics.responses[path, status] += 1
            self.log(f"{path} {status} {time.monotonic() - began:.2f} s")

    async def _route(self, scope: Scope, headers: Headers, receive: Receive, send: Send) -> None:
        if self.is_overloaded():
            raise RefusedError(503, "There are too many connections: try again, or raise --max-connections.")
        if scope["method"] == "OPTIONS":  # A browser asks what it may send.
            allowed = {
                "access-control-allow-methods": "GET, POST",
                "access-control-allow-headers": headers.get("access-control-request-headers", "*"),
            }
            return await Response(None, 204, allowed)(scope, receive, send)
        if scope["path"].removeprefix("/v1") != "/health":
            self.access.check_key(headers)
        return await self._router(scope, receive, send)

    def _refusal(self, error: Exception, scope: Scope, headers: Headers) -> Response:
        if isinstance(error, HTTPException):
            routes = ", ".join(f"/v1{path}" for path in PROTOCOLS)
            error = RefusedError(
                error.status_code, f"There is no such route: POST to {routes}, or GET /v1/models."
            )
        refusal = refusal_for(error)
        is_anthropic = "/messages" in scope["path"] or "anthropic-version" in headers
        closing = {"connection": "close"} if refusal.status in (408, 503) else {}
        body = refusal.for_anthropic() if is_anthropic else refusal.for_openai()
        return json_response(body, refusal.status, refusal.headers | closing)

    def _on_failure(self, error: Exception) -> None:
        """A bug is logged without its message, which might quote a prompt."""
        if isinstance(error, WorkerError):
            self.lost_worker = error
        if not isinstance(error, HTTPException) and refusal_for(error).status == 500:
            frames = "".join(traceback.format_tb(error.__traceback__))
            self.log(f"draftline has a bug ({type(error).__name__}): report this.\n{frames}")

    async def _answer(self, protocol: type[Exchange], request: Request) -> Response:
        return Answering(await self._exchange(protocol, request), self.service, self._on_failure)

    async def _count_tokens(self, protocol: type[Exchange], request: Request) -> Response:
        exchange = await self._exchange(protocol, request)
        count = await self.service.in_thread(partial(self.service.count_tokens, exchange))
        kind = {"object": "response.input_tokens"} if protocol is OpenAiResponse else {}
        return json_response({"input_tokens": count, **kind})

    async def _exchange(self, protocol: type[Exchange], request: Request) -> Exchange:
        def read(body: bytes) -> Exchange:
            limits.check_values(body)
            found = protocol(Fields.parsed(body), self.service.model)
            limits.check_text(found.prompts, found.options, found.choices, self.service.engine.context_size)
            return found

        try:
            body = await asyncio.wait_for(_body(request), BODY_SECONDS)
            return await self.service.in_thread(partial(read, body))
        except TimeoutError:
            raise RefusedError(
                408, f"The body did not arrive within {BODY_SECONDS:g} s: send it again."
            ) from None
        except RecursionError:
            raise RefusedError(400, "The body is nested too deeply: flatten it.") from None

    async def _models(self, _request: Request) -> Response:
        """Lists the model in a shape that both OpenAI's and Anthropic's clients accept."""
        name = self.service.model
        paging = {"has_more": False, "first_id": name, "last_id": name}
        return json_response({"object": "list", "data": [self._about_model()], **paging})

    async def _model(self, _request: Request) -> Response:
        return json_response(self._about_model())

    def _about_model(self) -> Json:
        name, size = self.service.model, self.service.engine.context_size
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

    async def _health(self, _request: Request) -> Response:
        if self.service.is_stopping:
            raise stopping()
        return json_response({"status": "ok"})

    async def _metrics(self, _request: Request) -> Response:
        self.service.record_ended()
        text = self.service.metrics.text(*self.service.counts)
        return PlainTextResponse(text, media_type="text/plain; version=0.0.4")


async def _body(request: Request) -> bytes:
    limits.check_bytes(int(request.headers.get("content-length", 0)))
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        limits.check_bytes(len(body))
    return bytes(body)
