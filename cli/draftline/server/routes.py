"""Finds what answers a request, reads its body, and runs those routes that need no tokens written."""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import TypeVar

from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp

from draftline.engine.engine import Engine
from draftline.server import limits
from draftline.server.answering import Answering, json_response
from draftline.server.catalog import Served
from draftline.server.problems import RefusedError, stopping
from draftline.server.protocols import descriptions, tokens
from draftline.server.protocols.chat_completions import ChatCompletion
from draftline.server.protocols.completions import TextCompletion
from draftline.server.protocols.embeddings import EmbeddingRequest
from draftline.server.protocols.exchange import Caller, Exchange, Json
from draftline.server.protocols.fields import Fields
from draftline.server.protocols.infill import Infill
from draftline.server.protocols.messages import AnthropicMessage
from draftline.server.protocols.ollama import OllamaChat, OllamaGenerate
from draftline.server.protocols.responses import OpenAiResponse
from draftline.server.service import Service

T = TypeVar("T")

BODY_SECONDS = 60.0
_WRITING: dict[str, type[Exchange]] = {
    "/v1/chat/completions": ChatCompletion,
    "/v1/completions": TextCompletion,
    "/v1/responses": OpenAiResponse,
    "/v1/messages": AnthropicMessage,
    "/infill": Infill,
    "/api/chat": OllamaChat,
    "/api/generate": OllamaGenerate,
}
_COUNTING = {"/v1/messages/count_tokens": AnthropicMessage, "/v1/responses/input_tokens": OpenAiResponse}
_ASKING: dict[str, Callable[[Fields, Served, Engine], Json]] = {
    "/tokenize": tokens.tokenize,
    "/detokenize": tokens.detokenize,
    "/api/show": descriptions.show,
}
_EMBEDDING = ("/v1/embeddings", "/api/embed")
_LISTING = {"/v1/models": descriptions.models, "/api/tags": descriptions.tags}
LOGGED = (*_WRITING, *_COUNTING, *_ASKING, *_EMBEDDING, *_LISTING, "/props", "/api/version")
"""Any other path may be anything, a key included."""


def usual_path(given: str) -> str:
    """Clients differ on whether /v1 is part of the address that they are given."""
    bare = given.rstrip("/").removeprefix("/v1")
    return f"/v1{bare}" if f"/v1{bare}" in LOGGED or bare.startswith("/models/") else bare


class Route:
    """One request's way to its answer. `passed_over` names what the request had that is not used."""

    def __init__(self, request: Request, service: Service, on_failure: Callable[[Exception], None]) -> None:
        self._request, self._service, self._on_failure = request, service, on_failure
        self.path = usual_path(request.scope["path"])
        self.passed_over: list[str] = []

    async def response(self, owner: str) -> ASGIApp:
        service, path = self._service, self.path
        match self._request.method, path:
            case "POST", _ if path in _WRITING:
                return Answering(*await self._exchange(_WRITING[path], owner), service, self._on_failure)
            case "POST", _ if path in _COUNTING:
                count = await service.count_tokens(*await self._exchange(_COUNTING[path], owner))
                kind = {"object": "response.input_tokens"} if _COUNTING[path] is OpenAiResponse else {}
                return json_response({"input_tokens": count, **kind})
            case "POST", _ if path in _ASKING:
                return await self._ask(_ASKING[path], *await self._read(lambda *both: both))
            case "POST", _ if path in _EMBEDDING:
                return await self._embed()
            case "GET" | "HEAD", _ if path in _LISTING:
                return json_response(await service.in_thread(lambda: _LISTING[path](service.models())))
            case "GET" | "HEAD", _ if path.startswith("/v1/models/"):
                find = partial(service.model_named, path.removeprefix("/v1/models/"))
                return json_response(descriptions.model(await service.in_thread(find)))
            case "GET" | "HEAD", "/props":
                find = partial(service.model_named, self._request.query_params.get("model"))
                return await self._ask(descriptions.props, Fields({}), await service.in_thread(find))
            case "GET" | "HEAD", "/api/version":
                return json_response(descriptions.OLLAMA_VERSION)
            case "GET" | "HEAD", "/health" | "":
                if service.is_stopping:
                    raise stopping()
                return json_response({"status": "ok"})
            case "GET" | "HEAD", "/metrics":
                service.record_ended()
                return Response(service.metrics.text(*service.counts), media_type="text/plain; version=0.0.4")
        status = 405 if path in (*LOGGED, "/health", "/metrics") else 404
        raise RefusedError(
            status, f"There is no such route: POST to {', '.join(_WRITING)}, or GET /v1/models."
        )

    async def _exchange(self, protocol: type[Exchange], owner: str) -> tuple[Exchange, Served]:
        def read(fields: Fields, model: Served) -> tuple[Exchange, Served]:
            found = protocol(fields, model.name, Caller(owner, self._service.items))
            limits.check_text(found.prompts, found.options, found.choices, model.context_size)
            return found, model

        return await self._read(read)

    async def _ask(
        self, answer: Callable[[Fields, Served, Engine], Json], fields: Fields, model: Served
    ) -> Response:
        def respond(engine: Engine) -> Response:
            found = answer(fields, model, engine)
            fields.finish()
            return json_response(found)

        return await self._service.with_engine(model, respond)

    async def _embed(self) -> Response:
        service = self._service
        if not (model := service.embeddings):
            fix = "start it with --embedding-model sentence-transformers/all-MiniLM-L6-v2, say"
            raise RefusedError(400, f"This server has no embedding model: {fix}.")
        asked = await self._read(
            lambda fields, _: EmbeddingRequest(fields, model, is_ollama="/api/" in self.path)
        )
        for text in asked.texts:
            async with service.embedding_turn:  # A long list holds up neither other clients nor many threads.
                if service.is_stopping or await self._request.is_disconnected():
                    raise stopping()
                await service.in_thread(partial(asked.embed, text))
        return await service.in_thread(lambda: json_response(asked.answer()))

    async def _read(self, reader: Callable[[Fields, Served], T]) -> T:
        def read(body: bytes) -> T:
            limits.check_values(body)
            fields = Fields.parsed(body)
            self.passed_over = fields.passed_over
            return reader(fields, self._service.model_named(fields.any("model") or fields.any("name")))

        try:
            body = await asyncio.wait_for(self._body(), BODY_SECONDS)
            return await self._service.in_thread(partial(read, body))
        except TimeoutError:
            raise RefusedError(
                408, f"The body did not arrive within {BODY_SECONDS:g} s: send it again."
            ) from None
        except RecursionError:
            raise RefusedError(400, "The body is nested too deeply: flatten it.") from None

    async def _body(self) -> bytes:
        limits.check_bytes(int(self._request.headers.get("content-length", 0)))
        body = bytearray()
        async for chunk in self._request.stream():
            body += chunk
            limits.check_bytes(len(body))
        return bytes(body)
