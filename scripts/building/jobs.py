"""Runs the set-up's commands side by side, and follows their progress in what they print."""

import os
import re
import signal
import subprocess
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

from building.progress import Display, Task

# How Ninja, Make and prefetch.py report. Only the last names its task.
_STEP = re.compile(r"\s*(?:((?:Downloading|Converting|Quantizing) [^[]*) )?\[ *(\d+)(?:/([1-9]\d*)|%)\]")
# Each file that quick.cmake joins takes as long as this many more of Ninja's steps.
_EXTRA_STEPS = 7


class Job:
    def __init__(self, label: str, command: Sequence[str], environment: Mapping[str, str], log: Path) -> None:
        self.task, self.log = Task(label), log
        # In a group of its own, so that its compilers can be stopped with it.
        self._process = subprocess.Popen(
            command,
            env=os.environ | {"PYTHONUNBUFFERED": "1", **environment},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            process_group=0,
        )
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    @property
    def is_running(self) -> bool:
        return self._process.poll() is None

    def succeeded(self) -> bool:
        self._reader.join()
        return self._process.wait() == 0

    def stop(self) -> None:
        if self.is_running:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGINT)  # On which pip deletes its temporary folders.
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(3)
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def _read(self) -> None:
        extra = extra_done = 0
        with self.log.open("w", buffering=1, encoding="utf-8") as log:
            for line in self._process.stdout or ():
                log.write(line)
                extra += _EXTRA_STEPS * ("-- A long step: " in line)
                if found := _STEP.match(line):
                    label, done, total = found.groups()
                    if label and label != self.task.label:
                        self.task = Task(label)
                    extra_done += _EXTRA_STEPS * bool(re.search(r" -c .*/joined/", line))
                    share = (int(done) + extra_done) / (int(total) + extra) if total else int(done) / 100
                    self.task.advance(share, time.monotonic())


class Jobs:
    """However the `with` block ends, no job outlives it."""

    def __init__(self, logs: Path) -> None:
        self._logs, self._display = logs, Display()
        self._all: list[Job] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for job in self._all:
            job.stop()
        self._display.clear()

    def start(self, name: str, label: str, command: Sequence[str], **environment: str) -> Job:
        self._all.append(job := Job(label, command, environment, self._logs / f"{name}.log"))
        return job

    def wait(self, job: Job) -> bool:
        """Shows every job's progress until this one ends. Returns whether it succeeded."""
        while job.is_running:
            self._display.show(one.task for one in self._all if one.is_running)
            time.sleep(0.1)
        self._display.clear()
        return job.succeeded()
