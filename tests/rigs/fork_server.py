"""Starts `draftline` as a fork of a process that has imported it already, which saves most of its start.

Each command is still a process of its own, with its own pipes, environment, folder and exit status.
Set DRAFTLINE_TESTS_NO_FORK to start every command anew.
"""

import atexit
import gc
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from importlib import import_module, reload
from types import ModuleType

IMPORTED = (
    *(
        "draftline.__main__",
        "draftline.commands.app",
        "draftline.commands.run",
        "draftline.warm.client",
        "draftline.batch.run",
        "draftline.batch.table",
        "draftline.commands.chat.session",
        "draftline.commands.terminal.answer",
    ),
    *(
        "gguf",
        "httpx2",
        "importlib.metadata",
        "numpy.ma",
        "pydantic.fields",
        "pydantic.main",
        "pydantic.type_adapter",
        "pydantic.types",
    ),
)
HUB_SETTINGS = "huggingface_hub.constants"
READ_AFTER_IMPORTS = ("XDG_", "HF_", "DRAFTLINE_", "PYTEST_", "NO_PROXY")


def _read_at_the_start():
    return {name: value for name, value in os.environ.items() if not name.startswith(READ_AFTER_IMPORTS)}


USUAL = _read_at_the_start()


def for_this_environment():
    """Returns the server, or None where a fork might not behave as a new process would."""
    is_usual = _read_at_the_start() == USUAL and threading.current_thread() is threading.main_thread()
    if is_usual and sys.platform == "linux" and not os.environ.get("DRAFTLINE_TESTS_NO_FORK"):
        return _server()
    return None


@cache
def _server():
    return ForkServer()


class ForkServer:
    def __init__(self):
        self._link, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", __file__, str(theirs.fileno())],
                **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
                pass_fds=[theirs.fileno()],
                cwd="/",
            )
        atexit.register(self._close)

    def run(self, command, data, folder, seconds):
        """Does what `subprocess.run` does when it captures the output."""
        (their_in, our_in), (our_out, their_out), (our_err, their_err) = os.pipe(), os.pipe(), os.pipe()
        order = os.memfd_create("order")
        text = json.dumps([command, dict(os.environ), str(folder or os.getcwd()), seconds])  # noqa: PTH109
        os.pwrite(order, text.encode(), 0)
        socket.send_fds(self._link, [b"run"], theirs := [their_in, their_out, their_err, order])
        for descriptor in theirs:
            os.close(descriptor)
        with ThreadPoolExecutor(2) as pool:
            pool.submit(_write_all, our_in, data)
            errors, output = pool.submit(_read_all, our_err), _read_all(our_out)
        status = self._link.recv(16)
        assert status, self._process.stderr.read().decode()
        if int(status) == -signal.SIGALRM:
            raise subprocess.TimeoutExpired(command, seconds, output, errors.result())
        return subprocess.CompletedProcess(command, int(status), output, errors.result())

    def _close(self):
        self._link.close()
        self._process.communicate()


def _write_all(descriptor, data):
    with suppress(BrokenPipeError), os.fdopen(descriptor, "wb") as pipe:
        pipe.write(data)


def _read_all(descriptor):
    with os.fdopen(descriptor, "rb") as pipe:
        return pipe.read()


def _serve(link):
    """Returns only in a child, with the descriptors that came with its order."""
    while descriptors := socket.recv_fds(link, 16, 4)[1]:
        if not (child := os.fork()):
            return descriptors
        for descriptor in descriptors:
            os.close(descriptor)
        link.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
    sys.exit()


def _become(*descriptors):
    *pipes, order = descriptors
    sys.argv, environment, folder, seconds = json.loads(_read_all(order))
    for number, pipe in enumerate(pipes):
        os.dup2(pipe, number)
        os.close(pipe)
    os.environ.clear()
    os.environ.update(environment)
    reload(sys.modules[HUB_SETTINGS])  # It reads the environment as it is imported.
    os.chdir(folder)
    signal.alarm(seconds)


if __name__ == "__main__":
    sys.modules["llama_cpp.llama"] = ModuleType("llama_cpp.llama")  # As the command does.
    for module in IMPORTED:
        import_module(module)
    assert {name for name in sys.modules if name.startswith("huggingface_hub.")} == {HUB_SETTINGS}
    gc.freeze()
    with socket.socket(fileno=int(sys.argv[1])) as parent:
        _become(*_serve(parent))
    sys.modules["draftline.__main__"].main()
