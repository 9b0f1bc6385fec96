"""Loads the kernels: those of a platform wheel, or else a build of its own. Either is tested once."""

import hashlib
import tempfile
from contextlib import suppress
from pathlib import Path

from draftline.backend.kernels import build, prebuilt
from draftline.backend.kernels.errors import UnavailableError
from draftline.backend.kernels.instruction_sets import flags_for, prebuilt_for
from draftline.backend.kernels.native import Kernels
from draftline.errors import brief
from draftline.reporting import Reporter
from draftline.storage import folders, records


def load(reporter: Reporter, instruction_set: str = "auto") -> Kernels:
    fingerprint = build.fingerprint(instruction_set)
    if not (shipped := prebuilt.path_of(prebuilt_for(instruction_set))).is_file():
        return _load_own(reporter, instruction_set, fingerprint)
    try:
        return _load_shipped(reporter, shipped, fingerprint)
    except UnavailableError as error:
        cause = error.cause
    except OSError as error:
        cause = f"draftline's kernels could not be loaded ({brief(error)})"
    with suppress(UnavailableError):
        return _load_own(reporter, instruction_set, fingerprint)
    raise UnavailableError(cause, "install draftline again, or install gcc or clang")


def check_again(kernels: Kernels, instruction_set: str = "auto") -> None:
    """Raises if loaded kernels fail their self-test. A build that was not kept has only just passed it."""
    for path in (_cached(kernels.fingerprint), prebuilt.path_of(prebuilt_for(instruction_set))):
        if path.is_file():
            return build.self_test(path)
    return None


def _cached(fingerprint: str) -> Path:
    return folders.cache("kernels") / f"{fingerprint}.so"


def _load_shipped(reporter: Reporter, shipped: Path, of_machine: str) -> Kernels:
    """It was compiled elsewhere, so it has yet to be tried on this CPU and with this build of llama.cpp."""
    fingerprint = f"{of_machine}-{_digest(shipped)[:12]}"
    if records.read(passed := records.path_for("kernels", "passed", fingerprint)) is not True:
        with reporter.progress("Checking the CPU kernels"):
            build.self_test(shipped)
        records.write(passed, True)
    return Kernels(shipped, fingerprint)


def _load_own(reporter: Reporter, instruction_set: str, fingerprint: str) -> Kernels:
    cached = _cached(fingerprint)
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
        build.compile_to(fresh, flags_for(instruction_set))
        kernels = Kernels(fresh, fingerprint)
        build.self_test(fresh)
        if keep_as:
            records.write(keep_as.with_suffix(".sha256"), _digest(fresh))
            fresh.replace(keep_as)
        return kernels


def _digest(path: Path) -> str:
    return hashlib.sha256(path.read_bytes()).hexdigest()
