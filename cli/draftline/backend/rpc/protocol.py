"""Frames the messages of llama.cpp's RPC protocol (version 10), and the heartbeat that draftline adds.

A request is a command of one byte, a length of eight, and a body. Some commands are answered, with a length
and a body. One side speaks at a time.
"""

import socket
import struct
from collections.abc import Callable
from enum import IntEnum

REQUEST, NUMBER = struct.Struct("<BQ"), struct.Struct("<Q")

HEARTBEAT, HEARTBEAT_SECONDS = b"\xff" * NUMBER.size, 0.25
"""A worker that is busy sends this in place of a reply's length, if the client has asked for it."""
# These two are flags in a worker's greeting. llama.cpp ignores both.
HAS_HEARTBEAT = 0x80
NO_PADDING = 0x40
"""The worker's tensors need no padding, so the client need not ask for their sizes.

Asking would cost several round trips at each new width.
"""
FLAGS_AT = 3

PLAIN_TCP = bytes(24)
"""The body of a greeting that offers no RDMA, which would go around the relays."""

_CHUNK = 2**20


class Command(IntEnum):
    ALLOCATE = 0
    ALIGNMENT = 1
    LARGEST_BUFFER = 2
    BASE = 3
    FREE = 4
    SET_BY_HASH = 7
    GET = 8
    COPY = 9
    MEMORY = 11
    ALLOCATION_SIZE = 13
    HELLO = 14
    DEVICE_COUNT = 15
    GET_ROWS = 19
    CONNECT_WORKERS = 20
    START_HEARTBEAT = 255


_REPLY_LENGTHS: dict[int, int] = {
    **dict.fromkeys([Command.SET_BY_HASH, Command.COPY], 1),
    **dict.fromkeys([Command.ALIGNMENT, Command.LARGEST_BUFFER, Command.BASE, Command.ALLOCATION_SIZE], 8),
    **dict.fromkeys([Command.ALLOCATE, Command.MEMORY], 16),
    Command.DEVICE_COUNT: 4,
    Command.HELLO: 4 + len(PLAIN_TCP),
}
ANSWERED = frozenset([*_REPLY_LENGTHS, Command.GET, Command.GET_ROWS])


def reply_length(command: int, body: bytes) -> int:
    """Returns the length of the reply to a command that is in `ANSWERED`."""
    if command == Command.GET:
        return int(NUMBER.unpack(body[-8:])[0])
    if command == Command.GET_ROWS:
        length, rows, _ = struct.unpack("<3Q", body[-24:])
        return int(length * rows)
    return _REPLY_LENGTHS[command]


class Wire:
    """A connection. Reading raises EOFError once the other end has closed it."""

    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connection
        self._buffer = memoryview(bytearray(_CHUNK))

    def read(self, count: int) -> bytes:
        data = bytearray()
        self.pass_on(count, data.extend)
        return bytes(data)

    def pass_on(self, count: int, take: Callable[[memoryview], object]) -> None:
        """Passes the next `count` bytes to `take` in pieces as they arrive. They may be gigabytes."""
        while count:
            if not (got := self.socket.recv_into(self._buffer, min(count, _CHUNK))):
                raise EOFError
            take(self._buffer[:got])
            count -= got

    def send(self, data: bytes | memoryview) -> None:
        self.socket.sendall(data)
