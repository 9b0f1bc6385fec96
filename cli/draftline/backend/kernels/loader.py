"""Loads the kernels, building and testing them first if this machine has not yet."""

import hashlib
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

from draftline.backend.kernels import build
from draftline.backend.kernels.errors import UnavailableError
from draftline.backend.kernels.native import Kernels
from draftline.errors import brief
from draftline.reporting import Reporter
from draftline.storage import folders, records


def load(reporter: Reporter, instruction_set: str = "auto") -> Kernels:
    fingerprint = build.fingerprint(instruction_set)
    cached = folders.cache("kernels") / f"{fingerprint}.so"
    # A library that is absent or fails its checksum is built. Loading a damaged one could crash the process.
    with suppress(OSError, AttributeError):
        if records.read(cached.with_suffix(".sha256")) == _digest(cached):
            return Kernels(cached, fingerprint)
    with reporter.progress("Building the CPU kernels"):
        # A cache folder that is read-only, or forbids running code, only costs a build each run.
        with suppress(OSError):
            cached.parent.mkdir(parents=True, exist_ok=True)
            return _build(instruction_set, fingerprint, cached)
        try:
            return _build(instruction_set, fingerprint, None)
        except OSError as error:
            raise UnavailableError(
                f"draftline's kernels could not be saved and loaded ({brief(error)})",
                "set XDG_CACHE_HOME to a folder that you can write to",
            ) from error


def _build(instruction_set: str, fingerprint: str, keep_as: Path | None) -> Kernels:
    with tempfile.TemporaryDirectory(dir=keep_as and keep_as.parent) as folder:
        fresh = Path(folder) / "kernels.so"
        build.compile_to(fresh, instruction_set)
        kernels = Kernels(fresh, fingerprint)
        # In a child process, so that even a crash is only a failed test.
        test = [sys.executable, "-P", "-m", f"{__package__}.selftest", str(fresh)]
        build.run_step(test, "they failed their self-test", "please report this, and use --kernels off")
        if keep_as:
            records.write(keep_as.with_suffix(".sha256"), _digest(fresh))
            fresh.replace(keep_as)
        return kernels


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
