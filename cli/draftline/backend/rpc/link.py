"""Relays between this process's llama.cpp and one worker, so that losing the worker is only an error.

On its own, llama.cpp aborts the process when a worker dies, and waits for ever when one goes silent. So it is
connected to this relay instead. When the worker fails, the relay answers in its place with zeros. The call in
progress then ends as usual, and `Link.check` raises before anyone uses its result.
"""

import os
import re
import socket
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count

from draftline.backend.rpc import protocol
from draftline.backend.rpc.protocol import NUMBER, REQUEST, Command, Wire
from draftline.errors import WorkerError, brief
from draftline.settings.addresses import address_text

_LONGEST_WAIT = 20
"""A worker that says it is busy gets this many times the timeout to answer."""
_CONNECT_SECONDS = 10
_ZEROS = bytes(2**16)
_STAND_INS: dict[int, int] = {
    Command.DEVICE_COUNT: 1,
    Command.ALIGNMENT: 64,
    Command.BASE: 2**12,
    Command.LARGEST_BUFFER: 2**40,
}
"""Stand-in answers, after a failure, to the commands whose reply llama.cpp asserts is not 0."""
_numbers = count()


class _NotAReplyError(Exception):
    """The peer sent something that is not a reply in llama.cpp's protocol."""


class _Remote(Wire):
    """The connection to a worker. It skips heartbeats, and raises TimeoutError after `timeout` of silence."""

    def __init__(self, connection: socket.socket, timeout: float) -> None:
        super().__init__(connection)
        connection.settimeout(timeout)
        self._timeout = timeout

    def expect_reply(self, length: int) -> None:
        deadline = self._deadline()
        while (head := self.read(NUMBER.size)) == protocol.HEARTBEAT:
            if time.monotonic() > deadline:
                raise TimeoutError
        if head != NUMBER.pack(length):
            raise _NotAReplyError

    def send(self, data: bytes | memoryview) -> None:
        """Sends all of `data`. A worker reads nothing while it computes, so heartbeats extend the wait."""
        rest, deadline = memoryview(data), self._deadline()
        while rest:
            try:
                rest = rest[self.socket.send(rest) :]
            except TimeoutError:
                if time.monotonic() > deadline or not self._took_heartbeats():
                    raise

    def _took_heartbeats(self) -> bool:
        taken = 0
        self.socket.setblocking(False)
        with suppress(BlockingIOError):
            while self.socket.recv(NUMBER.size, socket.MSG_PEEK) == protocol.HEARTBEAT:
                taken += len(self.socket.recv(NUMBER.size))
        self.socket.settimeout(self._timeout)
        return taken > 0

    def _deadline(self) -> float:
        return time.monotonic() + _LONGEST_WAIT * self._timeout


class Link:
    """The relay to one worker. llama.cpp connects to `endpoint` once, and the relay ends when it leaves."""

    def __init__(self, host: str, port: int, timeout: float) -> None:
        self.address, self._timeout, self._process = address_text(host, port), timeout, os.getpid()
        self._failure, self._flags = "", 0
        try:
            connection = socket.create_connection((host, port), min(timeout, _CONNECT_SECONDS))
            self._remote = _Remote(connection, timeout)
        except (OSError, UnicodeError) as error:
            raise WorkerError(
                f"The worker {self.address} cannot be reached ({brief(error)}): "
                "start `draftline worker` there, or correct --rpc."
            ) from None
        listener = socket.create_server(("127.0.0.1", 0))
        listener.settimeout(_CONNECT_SECONDS)
        # llama.cpp remembers each endpoint for ever, but ports are reused. It ignores text after the port, so
        # a serial number there makes the endpoint unique.
        self.endpoint = f"127.0.0.1:{listener.getsockname()[1]} #{next(_numbers)} to {self.address}"
        threading.Thread(target=self._run, args=(listener,), name="draftline link", daemon=True).start()

    @property
    def is_inherited(self) -> bool:
        """Whether this process is a fork of the link's owner, and so lacks the relay's and RPC threads."""
        return os.getpid() != self._process

    @property
    def has_failed(self) -> bool:
        return bool(self._failure)

    def check(self) -> None:
        if self.is_inherited:
            raise WorkerError(
                f"The worker {self.address} is connected to the process that this one was forked from: "
                "make a new Engine here."
            )
        if self._failure:
            raise WorkerError(f"The worker {self.address} {self._failure}.")

    def cut(self, failure: str = "has been disconnected: make a new Engine") -> None:
        """Disconnects from the worker, which then frees our buffers, and ends any wait for it."""
        if not self.is_inherited:
            self._failure = self._failure or failure
            with suppress(OSError):
                self._remote.socket.shutdown(socket.SHUT_RDWR)

    def _run(self, listener: socket.socket) -> None:
        with self._remote.socket, suppress(OSError, EOFError):
            with listener:
                local = Wire(listener.accept()[0])
            with local.socket:
                while True:
                    self._relay_one(local)

    def _relay_one(self, local: Wire) -> None:
        command, length = REQUEST.unpack(head := local.read(REQUEST.size))
        if command not in protocol.ANSWERED:
            self._send(head)
            local.pass_on(length, self._send)
            return
        body = local.read(length)
        length = protocol.reply_length(command, body)
        if command in (Command.GET, Command.GET_ROWS):
            self._send(head + body)
            self._relay_tensor(local, length)
        else:
            local.send(NUMBER.pack(length) + self._short_reply(command, head, body, length))

    def _short_reply(self, command: int, head: bytes, body: bytes, length: int) -> bytes:
        if command == Command.ALLOCATION_SIZE and self._flags & protocol.NO_PADDING:
            return bytes(length)  # llama.cpp rounds 0 up to the tensor's own size.
        self._send(head + (protocol.PLAIN_TCP if command == Command.HELLO else body))
        with self._watched():
            self._remote.expect_reply(length)
            reply = self._remote.read(length)
            return self._greeted(reply) if command == Command.HELLO else reply
        return _STAND_INS.get(command, 0).to_bytes(length, "little")

    def _greeted(self, reply: bytes) -> bytes:
        self._flags = reply[protocol.FLAGS_AT]
        if self._flags & protocol.HAS_HEARTBEAT:
            self._send(REQUEST.pack(Command.START_HEARTBEAT, 0))
        return reply[: -len(protocol.PLAIN_TCP)] + protocol.PLAIN_TCP

    def _relay_tensor(self, local: Wire, left: int) -> None:
        def deliver(data: memoryview) -> None:
            nonlocal left
            left -= len(data)
            local.send(data)

        local.send(NUMBER.pack(left))
        with self._watched():
            self._remote.expect_reply(left)
            self._remote.pass_on(left, deliver)
        while left:
            deliver(memoryview(_ZEROS)[:left])

    def _send(self, data: bytes | memoryview) -> None:
        if not self._failure:
            with self._watched():
                self._remote.send(data)

    @contextmanager
    def _watched(self) -> Iterator[None]:
        """Records and swallows a failure. The connection is then shut, so every later use fails at once."""
        try:
            yield
        except TimeoutError:
            self.cut(
                f"has not answered for {self._timeout:g} seconds or more: check it and the network, "
                "or raise --rpc-timeout"
            )
        except _NotAReplyError:
            self.cut("does not speak llama.cpp's RPC protocol: give the address of a `draftline worker`")
        except (OSError, EOFError):
            self.cut("has closed the connection: see what it has printed, and start it again")


def in_plain_words(logged: str) -> str:
    """Rewrites a line of llama.cpp's log to name a worker by its address, not its link's `endpoint`."""
    return re.sub(r"RPC\d+\[\S+ #\d+ to (\S+)\] buffer", r"on the worker \1 a buffer", logged)
