"""Connects a command to its background process, and starts that process if it is not running."""

import os
import socket
import sys
import warnings
from pathlib import Path

from draftline.errors import brief
from draftline.storage import sockets
from draftline.storage.sockets import Channel, LostError
from draftline.warm import identity


def connect() -> Channel:
    try:
        code = identity.of_code()
        path = sockets.path_for(code + identity.of_surroundings())
        if channel := sockets.connect(path):
            return channel
        with sockets.folder_locked(path.parent):
            return sockets.connect(path) or _start(path, code)
    except OSError as error:
        raise LostError(f"it cannot start ({brief(error)})") from None


def _start(path: Path, code: str) -> Channel:
    """The socket listens before the process exists, so nobody polls for it, and its death shows at once."""
    import subprocess  # Most commands never need it.

    path.unlink(missing_ok=True)
    with socket.socket(socket.AF_UNIX) as listener, warnings.catch_warnings():
        warnings.simplefilter("ignore", ResourceWarning)  # The process is meant to outlive this one.
        listener.bind(os.fspath(path))
        listener.listen(socket.SOMAXCONN)
        # It gets no terminal or pipe of this command's, so whoever waits for those is not kept waiting.
        pid = subprocess.Popen(
            [sys.executable, "-P", "-m", "draftline.warm.host", code],
            stdin=listener.fileno(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            cwd=path.parent,
            env=identity.environment(),
            start_new_session=True,
        ).pid
    path.with_suffix(".pid").write_text(str(pid))
    if not (channel := sockets.connect(path)):
        raise LostError("it cannot start")
    return channel
