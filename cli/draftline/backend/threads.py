"""Counts the cores to use. ggml's threads spin at barriers, so one too many is worse than one too few."""

import os
import re
import sys
from collections.abc import Container
from pathlib import Path

from draftline.storage import mac


def default_threads(root: Path = Path("/")) -> int:
    """Returns the number of physical cores that the affinity mask and the container's quota allow.

    Efficiency cores are left out, as at each barrier the other threads would wait for them.
    """
    return min(_cores(root, _efficiency_cpus(root)) or most_threads(root), most_threads(root))


def most_threads(root: Path = Path("/")) -> int:
    """Like `default_threads`, but counts Intel's efficiency cores, which the tuner uses if that is faster."""
    return max(1, int(min([_cores(root, ()), *_quotas(root)])))


def _efficiency_cpus(root: Path) -> set[int]:
    """Returns the CPUs that are Intel's efficiency cores. Linux lists them like `12-19,22`."""
    spans = re.findall(r"(\d+)(?:-(\d+))?", _read(root / "sys/devices/cpu_atom/cpus"))
    return {cpu for first, last in spans for cpu in range(int(first), int(last or first) + 1)}


def _cores(root: Path, left_out: Container[int]) -> int:
    if sys.platform == "darwin":
        # Apple's chips list their fastest cores first. An Intel Mac has only the second name.
        known = mac.sysctl(*(names := ("hw.perflevel0.physicalcpu", "hw.physicalcpu")))
        return next((int(known[name]) for name in names if name in known), (os.cpu_count() or 2) // 2)
    if sys.platform != "linux":
        return (os.cpu_count() or 2) // 2
    siblings = {
        _read(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or str(cpu)
        for cpu in os.sched_getaffinity(0)
        if cpu not in left_out
    }
    return len(siblings)


def _quotas(root: Path) -> list[float]:
    """CPUs allowed by this process's control group and each one above it, in cgroup v2 and v1."""
    groups = root / "sys/fs/cgroup"
    lines = _read(root / "proc/self/cgroup").splitlines()
    own = Path(next((line[4:] for line in lines if line.startswith("0::/")), ""))
    limits = [_read(groups / group / "cpu.max") for group in [own, *own.parents]]
    limits.append(" ".join(_read(groups / f"cpu/cpu.cfs_{part}_us") for part in ("quota", "period")))
    pairs = [limit.split() for limit in limits]
    return [int(pair[0]) / int(pair[1]) for pair in pairs if len(pair) == 2 and pair[0].isdigit()]


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
