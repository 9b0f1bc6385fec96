"""Listens for a worker's clients, and relays each to a llama.cpp server of its own.

The relay adds what llama.cpp's server lacks: several clients at once, a heartbeat while it computes, the
memory that is really free, and a limit on what is lent.
"""

import socket
import struct
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn

from draftline.backend.rpc import protocol
from draftline.backend.rpc.pool import Pool
from draftline.backend.rpc.protocol import NUMBER, REQUEST, Command, Wire
from draftline.errors import DraftlineError, InputError, brief
from draftline.reporting import Reporter
from draftline.settings.addresses import address_text

_PAIR, _DEVICE, _ALLOCATION = struct.Struct("<QQ"), struct.Struct("<I"), struct.Struct("<IQ")
_SHAPE = struct.Struct("<20x4I3I")
"""Reads a serialized tensor's four lengths and its first three strides."""
_LONGEST_QUERY = 2**16
_GREETING_SECONDS, _KEEPALIVE_SECONDS = 30, 60


def listen(host: str, port: int) -> socket.socket:
    try:
        family, *_, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        return socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        raise InputError(
            f"The worker cannot listen on {address_text(host, port)} ({brief(error).partition(' (')[0]}): "
            "choose another --port, or a --host that is this machine's."
        ) from None


class Worker:
    """`limit` is the most bytes to lend of each device. `available` gives this machine's free memory."""

    def __init__(
        self, pool: Pool, limit: int | None, available: Callable[[], int], reporter: Reporter
    ) -> None:
        self._pool, self.limit, self._available, self._reporter = pool, limit, available, reporter
        self._lent: Counter[int] = Counter()
        self._lock = threading.Lock()
        self.flags = protocol.HAS_HEARTBEAT | (protocol.NO_PADDING if pool.devices[0].is_cpu else 0)

    def serve(self, listener: socket.socket) -> NoReturn:
        while True:
            with suppress(ConnectionError):
                threading.Thread(target=self._serve_one, args=listener.accept(), daemon=True).start()

    def free(self, device: int, reported: int) -> int:
        """Returns the bytes left to lend. For a CPU it asks the system, as ggml calls all memory free."""
        free = self._available() if self._pool.devices[device].is_cpu else reported
        return free if self.limit is None else max(min(free, self.limit - self._lent[device]), 0)

    def lend(self, device: int, size: int) -> bool:
        """Counts `size` bytes as lent, or returns False if over the limit. A negative size gives back."""
        with self._lock:
            if fits := self.limit is None or self._lent[device] + size <= self.limit:
                self._lent[device] += size
        return fits

    def drop_if_cut_short(self, request: bytes) -> None:
        """Deletes a cached tensor that a full disk or Ctrl-C cut short: llama.cpp would use it as it is."""
        *_, matrices, stacks, _, _, matrix_bytes = _SHAPE.unpack_from(request)
        name = f"{NUMBER.unpack(request[-NUMBER.size :])[0]:016x}"
        with suppress(OSError):
            cache = self._pool.options.cache
            if cache and (cache / name).stat().st_size != stacks * matrices * matrix_bytes:
                (cache / name).unlink()

    def _serve_one(self, connection: socket.socket, peer: tuple[str, int]) -> None:
        with connection, suppress(OSError, EOFError):
            client = Wire(connection)
            _keep_alive(connection)
            connection.settimeout(_GREETING_SECONDS)
            if client.read(REQUEST.size) != REQUEST.pack(Command.HELLO, len(protocol.PLAIN_TCP)):
                return
            client.read(len(protocol.PLAIN_TCP))
            connection.settimeout(None)
            try:
                server = self._pool.take()
                try:
                    with server.connect() as inner:
                        _Session(self, client, Wire(inner)).run()
                finally:
                    self._pool.give_back(server)
            except DraftlineError as error:
                self._reporter.note(f"{peer[0]} could not be served. {error}")


class _Session:
    """One client, from its greeting on."""

    def __init__(self, worker: Worker, client: Wire, server: Wire) -> None:
        self._worker, self._client, self._server = worker, client, server
        self._buffers: dict[bytes, tuple[int, int]] = {}
        """The device and size of each allocated buffer, by its address."""
        self._replying = threading.Lock()
        self._is_busy = self._has_ended = self._has_heartbeat = False

    def run(self) -> None:
        try:
            with suppress(OSError, EOFError, struct.error, IndexError):
                greeting = bytearray(self._ask(Command.HELLO, protocol.PLAIN_TCP))
                greeting[protocol.FLAGS_AT] |= self._worker.flags
                self._reply(bytes(greeting[: -len(protocol.PLAIN_TCP)]) + protocol.PLAIN_TCP)
                while self._relay_one():
                    pass
        finally:
            self._has_ended = True
            with suppress(OSError):
                self._client.socket.shutdown(socket.SHUT_RDWR)
            with suppress(OSError):  # The server has freed everything once it has closed its end.
                self._server.socket.shutdown(socket.SHUT_WR)
                while self._server.socket.recv(2**16):
                    pass
            for device, size in self._buffers.values():
                self._worker.lend(device, -size)

    def _relay_one(self) -> bool:
        self._is_busy = False
        command, length = REQUEST.unpack(head := self._client.read(REQUEST.size))
        self._is_busy = True
        if command == Command.START_HEARTBEAT and not self._has_heartbeat:
            self._has_heartbeat = True
            threading.Thread(target=self._beat, daemon=True).start()
        elif command >= Command.CONNECT_WORKERS:  # The server would listen on every address for that.
            return False
        elif command not in protocol.ANSWERED and command != Command.FREE:
            self._server.send(head)
            self._client.pass_on(length, self._server.send)
        elif length > _LONGEST_QUERY:
            return False
        else:
            self._answer(command, self._client.read(length))
        return True

    def _answer(self, command: int, body: bytes) -> None:
        if command == Command.ALLOCATE:
            self._reply(self._allocate(body))
        elif command == Command.MEMORY:
            (device,), (free, total) = _DEVICE.unpack(body), _PAIR.unpack(self._ask(command, body))
            self._reply(_PAIR.pack(self._worker.free(device, free), min(total, self._worker.limit or total)))
        elif command == Command.FREE:
            self._server.send(REQUEST.pack(command, len(body)) + body)
            device, size = self._buffers.pop(body, (0, 0))
            self._worker.lend(device, -size)
        else:
            if command == Command.SET_BY_HASH:
                self._worker.drop_if_cut_short(body)
            length = self._send_request(command, body)
            with self._replying:
                self._client.send(NUMBER.pack(length))
                self._server.pass_on(length, self._client.send)

    def _allocate(self, body: bytes) -> bytes:
        """Returns the reply to a request for a buffer. All zeros means that there is no room."""
        (device, size), reply = _ALLOCATION.unpack(body), bytes(_PAIR.size)
        if self._worker.lend(device, size):
            try:
                reply = self._ask(Command.ALLOCATE, body)
            finally:
                if any(address := reply[: NUMBER.size]):
                    self._buffers[address] = device, size
                else:
                    self._worker.lend(device, -size)
        return reply

    def _send_request(self, command: int, body: bytes) -> int:
        """Sends a request, and returns the length of the server's reply, which the caller must read next."""
        self._server.send(REQUEST.pack(command, len(body)) + body)
        return int(NUMBER.unpack(self._server.read(NUMBER.size))[0])

    def _ask(self, command: int, body: bytes) -> bytes:
        return self._server.read(self._send_request(command, body))

    def _reply(self, body: bytes) -> None:
        with self._replying:
            self._client.send(NUMBER.pack(len(body)) + body)

    def _beat(self) -> None:
        with suppress(OSError):
            while not self._has_ended:
                time.sleep(protocol.HEARTBEAT_SECONDS)
                with self._replying:
                    if self._is_busy:
                        self._client.send(protocol.HEARTBEAT)


def _keep_alive(connection: socket.socket) -> None:
    """Turns on TCP keep-alive, so that a vanished client, such as a laptop, does not hold memory for ever."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name in ("TCP_KEEPIDLE", "TCP_KEEPALIVE", "TCP_KEEPINTVL"):  # The second is macOS's for the first.
        if hasattr(socket, name):
            connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), _KEEPALIVE_SECONDS)
