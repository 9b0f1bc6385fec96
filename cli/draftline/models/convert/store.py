"""Makes, finds and deletes converted models. One is there whole or not at all, however its making ends."""

import os
import shutil
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

from draftline.errors import InputError, RunError, brief
from draftline.models.disk import Need
from draftline.models.header import Header
from draftline.reporting import Reporter
from draftline.storage import folders

# The formats that can be made, which are those that need no importance matrix.
FORMATS = (
    *("F32", "F16", "BF16", "Q8_0", "Q6_K", "Q5_K_M", "Q5_K_S", "Q5_1", "Q5_0", "Q4_K_M", "Q4_K_S"),
    *("Q4_1", "Q4_0", "IQ4_NL", "IQ4_XS", "Q3_K_L", "Q3_K_M", "Q3_K_S", "Q2_K"),
)

_ORIGIN = "origin.txt"


def location(origin: str, version: str, name: str, quant: str) -> Path:
    """Returns a converted model's path. Users keep these across releases, so the layout must not change."""
    if quant not in FORMATS:
        raise InputError(f"{name} cannot be converted to {quant}: name one of {', '.join(FORMATS)}.")
    return folders.cache("models") / origin / version / f"{Path(name).name}-{quant}.gguf"


def origin_of(path: Path) -> str:
    """Returns the repo or the folder that a converted model was made from."""
    with suppress(OSError):
        return os.fsdecode((path.parent / _ORIGIN).read_bytes())
    return path.parts[-3].replace("--", "/", 1)


def remove(path: Path) -> None:
    """Delete a converted model, or the work folder of an unfinished one."""
    from filelock import FileLock, Timeout  # Slow to import.

    try:
        with FileLock(path.with_suffix(".lock")).acquire(blocking=False):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink()
    except Timeout:
        raise RunError(f"{path.stem} is being converted now: stop that first.") from None
    if not any(path.parent.glob("*.gguf")) and not any(path.parent.glob("*.partial")):
        shutil.rmtree(path.parent, ignore_errors=True)
        with suppress(OSError):
            path.parent.parent.rmdir()


def predict_header(folder: Path, name: str, quant: str, target: Path) -> Header:
    from draftline.models.convert import writing  # Slow to import, and of no use once a model is converted.

    return writing.predict_header(folder, name, quant, target)


def need(source_bytes: int, result: Header) -> Need:
    """Returns the disk space for a conversion, which keeps an unquantized copy until the result is done."""
    return Need(folders.cache("models"), source_bytes + result.weight_bytes, "XDG_CACHE_HOME")


def convert(
    folder: Path, weights: Sequence[str], name: str, quant: str, target: Path, reporter: Reporter
) -> None:
    """`weights` are the names of files in `folder`, or absolute paths."""
    # Slow to import, and of no use once a model is converted.
    from filelock import FileLock, Timeout

    from draftline.backend.quantize import quantize
    from draftline.models.convert.writing import write_gguf

    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with ExitStack() as cleanup:
            lock = FileLock(target.with_suffix(".lock"))
            try:
                cleanup.enter_context(lock.acquire(blocking=False))
            except Timeout:
                with reporter.progress(f"Waiting for another draftline to convert {name}"):
                    cleanup.enter_context(lock.acquire())
            if target.exists():
                return
            # The work folder's name is fixed, so that this run clears away what a killed one left.
            work = target.with_suffix(".partial")
            shutil.rmtree(work, ignore_errors=True)
            (target.parent / _ORIGIN).write_bytes(os.fsencode(name))
            work.mkdir()
            cleanup.callback(shutil.rmtree, work, ignore_errors=True)
            # The quantizer of a killed run may still be writing, so this run's files have their own names.
            exact, quantized = (work / f"{os.getpid()}-{stage}" for stage in ("exact", "quantized"))
            with reporter.progress(f"Converting {Path(name).name}") as advance:
                write_gguf(folder, weights, name, exact, advance)
            with reporter.progress(f"Quantizing {Path(name).name} to {quant}") as advance:
                quantize(exact, quantized, quant, advance)
            with quantized.open("rb+") as file:
                os.fsync(file.fileno())
            quantized.replace(target)
    except OSError as error:
        raise RunError(
            f"{name} cannot be converted into {target.parent} ({brief(error)}): "
            "free some space, or set XDG_CACHE_HOME to a folder that you can write to."
        ) from error
