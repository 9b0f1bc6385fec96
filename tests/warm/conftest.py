import os
import shutil
import signal
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from draftline.storage import sockets


class Warm:
    """Looks at the background processes of one test."""

    @staticmethod
    def rows():
        return [row for answer in sockets.ask_all("ps") for row in answer]

    @staticmethod
    def pids():
        return [int(path.read_text()) for path in sockets.folder().glob("*.pid")]

    @staticmethod
    def until(condition):
        deadline = time.monotonic() + 60
        while not condition():
            assert time.monotonic() < deadline
            time.sleep(0.02)

    @staticmethod
    def has_ended(pid):
        with suppress(psutil.NoSuchProcess):
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        return True

    def signal(self, number=signal.SIGKILL):
        (pid,) = self.pids()
        os.kill(pid, number)
        return pid


@pytest.fixture(autouse=True)
def warm(monkeypatch, kernels, tmp_path):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        monkeypatch.setenv("XDG_RUNTIME_DIR", folder)
        monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
        monkeypatch.delenv("DRAFTLINE_KEEP_ALIVE")
        yield Warm()
        sockets.ask_all("stop")


@pytest.fixture
def run(main_gguf, draft_gguf):
    return ("run", "-m", main_gguf, "-md", draft_gguf, "-t", 1, "--seed", 3)


@pytest.fixture
def own_model(main_gguf, tmp_path):
    return Path(shutil.copy(main_gguf, tmp_path / "own.gguf"))
