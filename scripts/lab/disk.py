"""`scripts/bench disk`: a main model of which half must be read from the disk in every pass. Linux only.

Each system has its own copy of the file. draftline is told that memory is short, and between any two passes
loses all of the file's pages, so that it keeps only its packed copy of half the weights.
A peer loses the file's second half. That favours it: when memory is really short, a loop over a file finds
none of it cached.
"""

import ctypes
import json
import os
import re
import shutil
import subprocess
import tempfile
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated
from unittest.mock import patch

import typer

from draftline.backend.kernels.native import PackedWeights, Streaming
from draftline.bench import peer as peers
from draftline.bench.prompts import read_prompts
from draftline.bench.report import report_on
from draftline.bench.run import USUAL_TOKENS, interleave, warm_up
from draftline.bench.systems import AUTO, PLAIN, Ours, Sample, System
from draftline.commands.options import for_engine, with_options
from draftline.commands.terminal.bench_report import show
from draftline.commands.terminal.reporter import TerminalReporter
from draftline.engine.engine import Engine, pull
from draftline.placement import streaming
from draftline.settings.resolve import resolve
from draftline.storage import folders
from lab.fresh import PAIR_OPTIONS

_AHEAD = 2**27


@dataclass
class _Metered:
    """Implements `System`, and counts what its process really reads from the disk."""

    system: System
    process: int
    bytes_read: int = 0
    tokens: int = 0

    @property
    def name(self) -> str:
        return self.system.name

    def run(self, prompt: str, max_tokens: int) -> Sample:
        before, sample = self._read(), self.system.run(prompt, max_tokens)
        self.bytes_read += self._read() - before
        self.tokens += sample.generated_tokens
        return sample

    def peak_memory(self) -> int | None:
        return self.system.peak_memory()

    def _read(self) -> int:
        return int(re.findall(r"read_bytes: (\d+)", Path(f"/proc/{self.process}/io").read_text())[0])


@with_options(PAIR_OPTIONS)
def disk(
    profile: str | None,
    flags: dict[str, object],
    prompts: Annotated[Path, typer.Argument(metavar="FILE", help="As for `draftline bench`.")],
    peer: Annotated[list[str] | None, typer.Option(metavar="NAME=COMMAND", help="As for bench.")] = None,
) -> None:
    """Compare auto, off and peers when at least half of the main model comes from the disk in every pass."""
    reporter, options = TerminalReporter(), for_engine(flags)
    settings, cases = replace(resolve(profile, flags), seed=1), read_prompts(prompts)
    options.pop("max_tokens", None)
    model, draft = pull(profile, reporter=reporter, **options)
    half = model.stat().st_size // 2 // 2**21 * 2**21
    with ExitStack() as running:
        # Not in the temporary folder, which may be in memory.
        folder = Path(running.enter_context(tempfile.TemporaryDirectory(dir=folders.cache("")))).resolve()
        subprocess.run(
            [
                "cc",
                "-O2",
                "-shared",
                "-fPIC",
                Path(__file__).with_name("drop_pages.c"),
                "-o",
                folder / "drop.so",
            ],
            check=True,
        )
        own = _copy(model, folder / "ours.gguf")
        engine = running.enter_context(
            _starved_engine(profile, options | {"model": own, "draft": draft}, half, running)
        )
        systems = [
            _Metered(Ours(name, engine, way), os.getpid())
            for name, way in {PLAIN: {"strategy": "off"}, AUTO: {}}.items()
        ]
        for at, (name, words) in enumerate(peers.parse_commands(peer or ()).items()):
            (command,) = peers.filled_in(
                {name: words}, copy := _copy(model, folder / f"{at}.gguf"), draft
            ).values()
            starved = [
                "env",
                f"LD_PRELOAD={folder / 'drop.so'}",
                f"DROPPED_FILE={copy}",
                f"KEPT_BYTES={half}",
            ]
            started = running.enter_context(
                peers.running(name, [*starved, *command], settings, engine.tokenize)
            )
            systems.append(_Metered(started, started.process.pid))
        warm_up([one.system for one in systems])
        length = settings.max_tokens or USUAL_TOKENS
        with reporter.progress("Measuring") as advance:
            samples = interleave(systems, [case.prompt for case in cases], length, advance)
        ours = [one.system for one in systems if isinstance(one.system, Ours)]
        report = report_on(ours, systems[2:], samples, [case.kind for case in cases], length, changed=False)
    read = {one.name: round(one.bytes_read / one.tokens / 1e6) for one in systems}
    if settings.json:
        print(json.dumps(asdict(report) | {"megabytes_read_for_a_token": read}))
    else:
        show(report)
        print(f"MB read from the disk for each token, of a file of {2 * half / 1e6:.0f}: {read}")


def _copy(source: Path, target: Path) -> Path:
    """Copy a file and sync it to disk, since pages that are not yet written out cannot be dropped."""
    with Path(shutil.copyfile(source, target)).open("rb") as file:
        os.fsync(file.fileno())
    return target


def _starved_engine(profile: str | None, options: dict[str, object], half: int, running: ExitStack) -> Engine:
    path, read_ahead = Path(str(options["model"])), PackedWeights.read_ahead
    drop = ctypes.CDLL(str(path.with_name("drop.so"))).drop_pages
    streamed = Streaming(0.5, _AHEAD)
    running.enter_context(patch.object(streaming, "plan", lambda one, *_: streamed if one.is_main else None))
    engine = Engine(profile, reporter=TerminalReporter(), **options, seed=1, prompt_cache=False)

    def drop_first(packed: PackedWeights) -> None:
        if packed is engine._pair.main.weights.packed:
            drop(os.fsencode(path), ctypes.c_size_t(0))
        read_ahead(packed)

    running.enter_context(patch.object(PackedWeights, "read_ahead", drop_first))
    return engine
