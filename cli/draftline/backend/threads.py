"""How many threads to use. ggml's threads spin at barriers, so one too many is far worse than one too few."""

import os
import subprocess
import sys
from contextlib import suppress
from pathlib import Path


def default_threads(root: Path = Path("/")) -> int:
    """One for each physical core that the affinity mask and the container's quota allow."""
    return max(1, int(min([_cores(root), *_quotas(root)])))


def _cores(root: Path) -> int:
    if sys.platform == "darwin":
        with suppress(OSError, ValueError, subprocess.SubprocessError):
            performance_cores = ["/usr/sbin/sysctl", "-n", "hw.perflevel0.physicalcpu"]
            return int(subprocess.check_output(performance_cores, stderr=subprocess.DEVNULL))
    if not hasattr(os, "sched_getaffinity"):
        return (os.cpu_count() or 2) // 2
    siblings = {
        _read(root / f"sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or str(cpu)
        for cpu in os.sched_getaffinity(0)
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
