"""Starts a peer, which is a llama-server, from its command line, and measures it by its own clock."""

import shlex
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import IO

import httpx2

from draftline.bench.systems import Sample, peak_memory_of
from draftline.errors import InputError, RunError, brief
from draftline.settings.schema import Settings

_HOST = "127.0.0.1"
_START_SECONDS = 600
_SAME_NAMES = (
    *("temperature", "top_k", "top_p", "min_p", "seed", "stop"),
    *("repeat_penalty", "presence_penalty", "frequency_penalty"),
)


@dataclass(frozen=True)
class Peer:
    """Implements `systems.System`. It is sent token ids, so that it reads exactly what draftline reads."""

    name: str
    process: subprocess.Popen[bytes]
    client: httpx2.Client
    settings: Settings
    tokenize: Callable[[str], list[int]]

    def run(self, prompt: str, max_tokens: int, *, cache_prompt: bool = False) -> Sample:
        request = {name: getattr(self.settings, name) for name in _SAME_NAMES} | {
            "prompt": self.tokenize(prompt),
            "n_predict": max_tokens,
            "cache_prompt": cache_prompt,
            "return_tokens": True,
        }
        try:
            answer = self.client.post("/completion", json=request).raise_for_status().json()
            times = answer["timings"]
            counts = times["predicted_n"], times["prompt_n"]
            seconds = times["prompt_ms"] / 1e3, times["predicted_ms"] / 1e3
            return Sample(answer["content"], *counts, *seconds, answer.get("tokens") or ())
        except (httpx2.HTTPError, ValueError, KeyError, TypeError) as error:
            raise RunError(f"The peer {self.name} failed ({brief(error)}): try it by hand.") from error

    def peak_memory(self) -> int | None:
        return peak_memory_of(self.process.pid)


def parse_commands(texts: Sequence[str]) -> dict[str, list[str]]:
    """Parse `NAME=COMMAND` texts. Returns the words of each command line, by the peer's name."""
    commands: dict[str, list[str]] = {}
    for text in texts:
        name, _, command = (part.strip() for part in text.partition("="))
        try:
            words = shlex.split(command)
        except ValueError:
            words = []
        if not name or not words:
            raise InputError(
                f"--peer {text!r} is not NAME=COMMAND: write it as 'mine=llama-server -m {{model}}'."
            )
        if name in commands:
            raise InputError(f"Two peers are named {name}: rename one.")
        commands[name] = words
    return commands


def filled_in(commands: Mapping[str, Sequence[str]], model: Path, draft: Path | None) -> dict[str, list[str]]:
    filled = {}
    for name, words in commands.items():
        if draft is None and any("{draft}" in word for word in words):
            raise InputError(f"The peer {name} asks for {{draft}}, and there is none: name one with --draft.")
        filled[name] = [word.replace("{model}", str(model)).replace("{draft}", str(draft)) for word in words]
    return filled


@contextmanager
def running(
    name: str, command: Sequence[str], settings: Settings, tokenize: Callable[[str], list[int]]
) -> Iterator[Peer]:
    with socket.create_server((_HOST, 0)) as probe:
        port = probe.getsockname()[1]
    address = ["--host", _HOST, "--port", str(port)]
    client = httpx2.Client(base_url=f"http://{_HOST}:{port}", timeout=None, trust_env=False)
    with tempfile.TemporaryFile() as log, client:
        try:
            process = subprocess.Popen([*command, *address], stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        except OSError as error:
            raise InputError(f"The peer {name} cannot start ({brief(error)}): check {command[0]}.") from None
        try:
            _wait_until_ready(name, process, client, log)
            yield Peer(name, process, client, settings, tokenize)
        finally:
            process.kill()
            process.wait()


def _wait_until_ready(
    name: str, process: subprocess.Popen[bytes], client: httpx2.Client, log: IO[bytes]
) -> None:
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(httpx2.HTTPError):
            if client.get("/health", timeout=5).is_success:
                return
        time.sleep(0.02)
    log.seek(0)
    last = (log.read().decode(errors="replace").strip().splitlines() or ["it printed nothing"])[-1]
    raise RunError(f"The peer {name} did not start serving ({last}): try its command line by hand.")
