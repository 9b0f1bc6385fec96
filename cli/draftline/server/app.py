"""The checks, the log line and the error handling that every request goes through."""

import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass, field

from starlette.datastructures import MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from draftline.errors import WorkerError
from draftline.server.access import Access
from draftline.server.answering import Answering, json_response
from draftline.server.problems import RefusedError, refusal_for
from draftline.server.routes import LOGGED, Route
from draftline.server.service import Service

_LEFT = 499
"""What nginx logs for a client that left before its answer."""
_MOST_NAMED = 256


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
    _named: set[str] = field(default_factory=set)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, began, status = Request(scope, receive), time.monotonic(), _LEFT
        route, response = Route(request, self.service, self._on_failure), None
        added: dict[str, str] = {}

        async def sending(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                if route.passed_over:
                    added["x-draftline-ignored"] = ", ".join(route.passed_over)
                    self._name_once(route.passed_over)
                MutableHeaders(scope=message).update(added)
            await send(message)

        try:
            self.access.check_source(request.headers)
            if origin := request.headers.get("origin"):
                added |= {"access-control-allow-origin": origin, "vary": "origin"}
            response = await self._response(request, route)
            await response(scope, receive, sending)
        except ClientDisconnect:
            pass
        except Exception as error:
            self._on_failure(error)
            if status == _LEFT:
                await _refusal(error, request, route.path)(scope, receive, sending)
        if route.path in LOGGED:
            self.service.metrics.responses[route.path, status] += 1
            reuse = response.reuse if isinstance(response, Answering) else ""
            self.log(f"{route.path} {status} {time.monotonic() - began:.2f} s{reuse}")

    async def _response(self, request: Request, route: Route) -> ASGIApp:
        if self.is_overloaded():
            raise RefusedError(503, "There are too many connections: try again, or raise --max-connections.")
        if request.method == "OPTIONS":  # A browser asks what it may send.
            allowed = {
                "access-control-allow-methods": "GET, POST",
                "access-control-allow-headers": request.headers.get("access-control-request-headers", "*"),
            }
            return Response(None, 204, allowed)
        return await route.response("" if route.path == "/health" else self.access.check_key(request.headers))

    def _name_once(self, passed_over: list[str]) -> None:
        if (new := [one for one in passed_over if one not in self._named]) and len(self._named) < _MOST_NAMED:
            self._named.update(new)
            self.log(f"Passed over, in this request and in later ones: {', '.join(new)}.")

    def _on_failure(self, error: Exception) -> None:
        """A bug is logged without its message, which might quote a prompt."""
        if isinstance(error, WorkerError):
            self.lost_worker = error
        if refusal_for(error).status == 500:
            frames = "".join(traceback.format_tb(error.__traceback__))
            self.log(f"draftline has a bug ({type(error).__name__}): report this.\n{frames}")


def _refusal(error: Exception, request: Request, path: str) -> Response:
    refusal = refusal_for(error)
    if "/messages" in path or "anthropic-version" in request.headers:
        body = refusal.for_anthropic()
    else:
        body = refusal.for_ollama() if path.startswith("/api/") else refusal.for_openai()
    return json_response(body, refusal.status, refusal.headers)
