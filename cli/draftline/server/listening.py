"""Runs the HTTP application on uvicorn, and stops it in good order."""

import asyncio
import errno
import socket
from types import FrameType
from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from draftline.errors import InputError, brief
from draftline.server.app import App
from draftline.settings.addresses import address_text

IDLE_SECONDS = 30.0
_LAST_WORDS_SECONDS = 2
"""For the streams that were ended to say so."""


def bound(host: str, port: int) -> socket.socket:
    """Binds the port before the models load, so that a port in use is reported at once.

    Clients that connect meanwhile wait until the server is ready.
    """
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family, backlog=1024)
    except (OSError, UnicodeError) as error:
        code = getattr(error, "errno", None)
        if code == errno.EADDRINUSE:
            raise InputError(f"Port {port} is in use: stop what has it, or choose another --port.") from None
        fix = (
            "choose a --port from 1024 up"
            if code == errno.EACCES
            else "give an address of this machine as --host"
        )
        cause = brief(error).partition(" (while")[0]
        raise InputError(f"Cannot listen on {address_text(host, port)} ({cause}): {fix}.") from None


class _Connection(H11Protocol):
    """A connection with time limits. uvicorn's own waits for ever for headers, or for a client to read."""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        # asyncio sets this only on sockets that it made. Without it, small writes wait for acknowledgements.
        transport.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._check(None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def _check(self, before: object) -> None:
        unsent = self.transport.get_write_buffer_size()
        is_waiting = bool(unsent) or self.cycle is None or self.cycle.response_complete
        now = (id(self.cycle), unsent) if is_waiting else None
        if is_waiting and now == before:
            self.transport.abort()
        self._timer: asyncio.TimerHandle = self.loop.call_later(IDLE_SECONDS, self._check, now)


class Server(uvicorn.Server):
    """After a signal, answers have `grace` seconds to finish. A second signal ends them at once."""

    def __init__(self, app: App, *, most_connections: int, grace: float) -> None:
        config = uvicorn.Config(
            app,
            interface="asgi3",
            http=_Connection,
            ws="none",
            loop="asyncio",
            lifespan="off",
            log_config=None,
            log_level="critical",
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=int(IDLE_SECONDS),
            timeout_graceful_shutdown=int(grace) + 1 + _LAST_WORDS_SECONDS,
        )
        super().__init__(config)
        self._app, self._service, self._grace = app, app.service, grace
        app.is_overloaded = lambda: len(self.server_state.connections) > most_connections

    def serve_on(self, listener: socket.socket) -> None:
        with self._service.threads:  # They use the engine, so they have to end before it closes.
            self.run([listener])
        if self._app.lost_worker:
            raise self._app.lost_worker

    async def on_tick(self, counter: int) -> bool:
        """Returns whether to stop."""
        return bool(self._app.lost_worker) or await super().on_tick(counter)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        if self.should_exit:
            asyncio.get_running_loop().call_soon_threadsafe(self._service.end_all)
        else:
            super().handle_exit(sig, frame)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        self._service.is_stopping = True
        asyncio.get_running_loop().call_later(self._grace, self._service.end_all)
        await super().shutdown(sockets)
