"""Measures this machine's main memory, within any container's limit."""

import os
import sys
from contextlib import suppress
from pathlib import Path

RESERVE = 300 * 10**6
"""The bytes set aside for Python, llama.cpp's working buffers and the logits."""


def total(root: Path = Path("/")) -> int:
    """Returns the machine's memory in bytes, or the container's limit if that is lower."""
    machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([machine, *_container_limits(root).values()])


def available(root: Path = Path("/")) -> int:
    """Returns the bytes that can be had now without swapping, or the total if the system does not say."""
    rooms = [total(root)]
    if kilobytes := _number(root / "proc/meminfo", "MemAvailable:"):
        rooms.append(1024 * kilobytes)
    elif sys.platform != "linux":
        import psutil

        rooms.append(psutil.virtual_memory().available)
    for group, limit in _container_limits(root).items():
        # Cached files do not count as used, because the system drops them when memory is needed.
        used = _number(group / "memory.stat", "anon") or _number(group / "memory.stat", "total_rss")
        rooms.append(max(limit - used, 0))
    return min(rooms)


def taken(root: Path = Path("/")) -> int:
    """Returns this process's bytes that `available` counts as used. It is 0 if the system does not say."""
    if sys.platform != "linux":  # There, the mapped weights that are in use do not count as available either.
        import psutil

        return psutil.Process().memory_info().rss
    return 1024 * _number(root / "proc/self/status", "RssAnon:")


def margin() -> int:
    """Returns the bytes that should stay available. With less, idle models are unloaded."""
    return max(total() // 20, RESERVE)


def _container_limits(root: Path) -> dict[Path, int]:
    """Returns the limit of each control group that holds this process, keyed by the group's folder."""
    own, limits = Path(), {}
    with suppress(OSError, StopIteration):
        lines = (root / "proc/self/cgroup").read_text().splitlines()
        own = Path(next(line[4:] for line in lines if line.startswith("0::/")))
    for name in [Path("memory/memory.limit_in_bytes"), *(up / "memory.max" for up in [own, *own.parents])]:
        file = root / "sys/fs/cgroup" / name
        with suppress(OSError, ValueError):
            limits[file.parent] = int(file.read_text())
    return limits


def _number(file: Path, name: str) -> int:
    """Returns the number after `name` in a file with a name and a number on each line, or else 0."""
    with suppress(OSError, ValueError):
        for line in file.read_text().splitlines():
            if line.split()[:1] == [name]:
                return int(line.split()[1])
    return 0
