"""The real `draftline serve`, as a process on loopback."""

import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence

import httpx2
import psutil

from draftline.errors import RunError


class LoopbackServer:
    def __init__(
        self, *options: object, program: Sequence[str] = (sys.executable, "-m", "draftline")
    ) -> None:
        self._log = tempfile.TemporaryFile("a+")  # noqa: SIM115
        command = [*program, "serve", "--port", "0", *map(str, options)]
        self.process = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=self._log, text=True
        )
        assert self.process.stdout
        if not (found := re.search(r":(\d+)/v1", self.process.stdout.readline())):
            self.process.wait()
            raise RunError(f"The server did not start: {self.log}")
        self.port = int(found[1])
        self.url = f"http://127.0.0.1:{self.port}"
        self.client = httpx2.Client(base_url=self.url, timeout=600, trust_env=False)

    @property
    def log(self) -> str:
        self._log.seek(0)
        return self._log.read()

    @property
    def metrics(self) -> dict[str, float]:
        lines = (
            line.rpartition(" ") for line in self.client.get("/metrics").text.splitlines() if line[0] != "#"
        )
        return {name.removeprefix("draftline_"): float(value) for name, _, value in lines}

    @property
    def resident_bytes(self) -> int:
        return psutil.Process(self.process.pid).memory_info().rss

    def close(self) -> None:
        self.client.close()
        with self.process, self._log:
            self.process.kill()
