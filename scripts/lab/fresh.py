"""`scripts/bench fresh`: as `draftline bench`, but each of our answers comes from a new `draftline run`."""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Annotated
from unittest.mock import patch

import typer

from draftline.bench import peer as peers
from draftline.bench.prompts import read_prompts
from draftline.bench.report import report_on
from draftline.bench.run import USUAL_TOKENS, interleave, warm_up
from draftline.bench.systems import AUTO, PLAIN, Sample, peak_memory_of
from draftline.commands.options import for_engine, whole_numbers, with_options
from draftline.commands.terminal.bench_report import show
from draftline.commands.terminal.reporter import TerminalReporter
from draftline.engine.engine import Engine, pull
from draftline.errors import RunError
from draftline.settings.resolve import resolve
from draftline.settings.schema import MAX_DRAFT, SWITCHES, key
from draftline.storage import sockets

PAIR_OPTIONS = ("model", "draft", "threads", "instruction_set", "max_tokens", "temperature", "json")


def command_line(words: Sequence[str], profile: str | None, options: Mapping[str, object]) -> list[str]:
    flags = [
        f"--{'' if value else 'no-'}{key(name)}" if name in SWITCHES else f"--{key(name)}={value}"
        for name, value in options.items()
    ]
    return [sys.executable, "-m", "draftline", *words, *(["-P", profile] if profile else []), *flags]


def run_command(profile: str | None, options: Mapping[str, object]) -> list[str]:
    """Each command loads the models itself, unless `options` have a `keep_alive`."""
    return command_line(["run", "--no-save"], profile, {"keep_alive": 0, **options})


@contextmanager
def own_warm_models() -> Iterator[None]:
    """Gives the commands inside it background processes of their own, and ends those afterwards."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, patch.dict(os.environ, XDG_RUNTIME_DIR=folder):
        try:
            yield
        finally:
            sockets.ask_all("stop")


@dataclass
class OneShot:
    """Implements `bench.systems.System`."""

    name: str
    command: list[str]
    waits: list[float] = field(default_factory=list)
    """For each answer, the seconds from starting the command until it printed."""
    peaks: list[int] = field(default_factory=list)

    def run(self, prompt: str, max_tokens: int) -> Sample:
        command = [*self.command, "--json", f"--max-tokens={max_tokens}", f"--prompt={prompt}"]
        with tempfile.TemporaryFile() as said:
            began = time.perf_counter()
            child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=said)
            assert child.stdout
            with child.stdout:
                printed = child.stdout.read(1)
                self.waits.append(time.perf_counter() - began)
                peak = peak_memory_of(child.pid)  # On Linux, `ru_maxrss` is never below this process's own.
                printed += child.stdout.read()
            _, child.returncode, usage = os.wait4(child.pid, 0)
            said.seek(0)
            if child.returncode:
                raise RunError(f"{self.name} failed: {said.read().decode(errors='replace').strip()}")
        reply = json.loads(printed)
        self.peaks.append(peak or usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024))
        timed = ("text", "generated_tokens", "prompt_tokens", "prompt_seconds", "decode_seconds", "tokens")
        return Sample(**{name: reply[name] for name in (*timed, "drafters")})

    def peak_memory(self) -> int | None:
        return max(self.peaks, default=None)


@with_options([*PAIR_OPTIONS, "ctx_size", "think"])
def fresh(
    profile: str | None,
    flags: dict[str, object],
    prompts: Annotated[Path, typer.Argument(metavar="FILE", help="As for `draftline bench`.")],
    lengths: Annotated[str, typer.Option(metavar="N,N", help="Fixed draft lengths to try.")] = "",
    by_hand: Annotated[str, typer.Option(metavar="N,N", help="Also try auto on these --threads.")] = "",
    busy: Annotated[int, typer.Option(min=0, max=512, help="Busy loops to run all the while.")] = 0,
    peer: Annotated[list[str] | None, typer.Option(metavar="NAME=COMMAND", help="As for bench.")] = None,
) -> None:
    """Compare one-shot commands, which start with only what earlier commands left in the cache."""
    reporter, options = TerminalReporter(), for_engine(flags)
    settings, cases = replace(resolve(profile, flags), seed=1), read_prompts(prompts)
    ways: dict[str, dict[str, object]] = {PLAIN: {"strategy": "off"}, AUTO: {}}
    ways |= {f"fixed {n}": {"draft_max": n} for n in _numbers(lengths, "--lengths")}
    ways |= {f"auto, -t {n}": {"threads": n} for n in _numbers(by_hand, "--by-hand")}
    options.pop("max_tokens", None)
    ours = [OneShot(name, run_command(profile, {**options, **own, "seed": 1})) for name, own in ways.items()]
    commands = peers.filled_in(peers.parse_commands(peer or ()), *pull(profile, reporter=reporter, **options))
    with ExitStack() as running:
        tokenizer = running.enter_context(Engine(profile, reporter=reporter, **options, strategy="off"))
        settings = tokenizer.with_model_defaults(settings)
        others = [
            running.enter_context(peers.running(name, command, settings, tokenizer.tokenize))
            for name, command in commands.items()
        ]
        running.enter_context(_busy_loops(busy))
        warm_up([*ours, *others])
        length = settings.max_tokens or USUAL_TOKENS
        with reporter.progress("Measuring") as advance:
            samples = interleave([*ours, *others], [case.prompt for case in cases], length, advance)
        report = report_on(ours, others, samples, [case.kind for case in cases], length, changed=False)
    if settings.json:
        print(json.dumps(asdict(report)))
    else:
        show(report)


def _numbers(text: str, flag: str) -> list[int]:
    return whole_numbers(text, flag, MAX_DRAFT) if text else []


@contextmanager
def _busy_loops(count: int) -> Iterator[None]:
    # Each ends by itself if this process is killed.
    spin = f"import os\nwhile os.getppid() == {os.getpid()}: sum(range(10**5))"
    with ExitStack() as started:
        for _ in range(count):
            started.callback(started.enter_context(subprocess.Popen([sys.executable, "-c", spin])).kill)
        yield
