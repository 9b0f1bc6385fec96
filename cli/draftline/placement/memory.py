"""This machine's main memory."""

import os
from contextlib import suppress
from pathlib import Path

from draftline.errors import InputError
from draftline.text.sizes import size

RESERVE = 300 * 10**6
"""The bytes set aside for Python, llama.cpp's working buffers and the logits."""


def total(root: Path = Path("/")) -> int:
    """Returns the machine's memory in bytes, or the container's limit if that is lower."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    own = Path()
    with suppress(OSError, StopIteration):
        lines = (root / "proc/self/cgroup").read_text().splitlines()
        own = Path(next(line[4:] for line in lines if line.startswith("0::/")))
    for name in [Path("memory/memory.limit_in_bytes"), *(up / "memory.max" for up in [own, *own.parents])]:
        with suppress(OSError, ValueError):
            limits.append(int((root / "sys/fs/cgroup" / name).read_text()))
    return min(limits)


def available() -> int:
    """Returns the bytes that can be had now without swapping, or the total if the system does not say."""
    with suppress(OSError, StopIteration, ValueError):
        lines = Path("/proc/meminfo").read_text().splitlines()
        kilobytes = next(line.split()[1] for line in lines if line.startswith("MemAvailable:"))
        return min(1024 * int(kilobytes), total())
    return total()


def judge(weights: int, caches: int, context: int) -> str | None:
    """Returns a warning if the weights do not fit.

    Raises if the caches do not: llama.cpp touches them all.
    """
    there = total()
    if caches + RESERVE > there:
        raise InputError(
            f"A context of {context:,} tokens needs {size(caches + RESERVE)}, and this machine has "
            f"{size(there)}: lower --ctx-size."
        )
    if weights + caches + RESERVE <= there:
        return None
    return (
        f"Weights of {size(weights)} and caches of {size(caches)} do not fit in this machine's "
        f"{size(there)}, so each pass will read from disk, which is slow: a smaller quant would help."
    )
