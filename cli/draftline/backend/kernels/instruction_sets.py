"""Lists the instruction sets that the kernels can be built for, and finds those that this CPU has."""

import platform
import sys
from functools import cache
from pathlib import Path
from typing import NamedTuple

from draftline.backend.kernels.errors import UnavailableError


class InstructionSet(NamedTuple):
    machine: str
    features: frozenset[str]
    """The CPU features that it needs, as /proc/cpuinfo names them."""
    flags: tuple[str, ...]
    """The compiler's flags. simd.h picks its code by the macros that they define."""


def _x86(*features: str) -> InstructionSet:
    every = ("avx2", "fma", "f16c", *features)
    return InstructionSet("x86_64", frozenset(every), tuple(f"-m{name.replace('_', '')}" for name in every))


SETS = {
    "avx2": _x86(),
    "avx-vnni": _x86("avx_vnni"),
    "avx512": _x86("avx512f", "avx512bw"),
    "avx512-vnni": _x86("avx512f", "avx512bw", "avx512_vnni"),
    "neon": InstructionSet("aarch64", frozenset({"asimddp"}), ("-march=armv8.2-a+dotprod",)),
    "neon-i8mm": InstructionSet(
        "aarch64", frozenset({"asimddp", "i8mm"}), ("-march=armv8.2-a+dotprod+i8mm",)
    ),
}
"""For each kind of machine, the fastest is the last."""

_FEATURE_LINES = ("flags", "Features")


def available() -> list[str]:
    """Returns this CPU's sets. If the system lists no features, as on macOS, it returns only the baseline."""
    machine, words = platform.machine().replace("arm64", "aarch64"), set(cpu().split())
    names = [name for name, one in SETS.items() if one.machine == machine]
    if words.isdisjoint(_FEATURE_LINES):
        return names[:1]
    return [name for name in names if SETS[name].features <= words]


def flags_for(name: str) -> list[str]:
    """Returns the compiler's flags for a set. `auto` is the best that both the CPU and the compiler have."""
    if not (here := available()):
        raise UnavailableError(
            "draftline's kernels need Linux or macOS, on a CPU with AVX2 or with NEON's dot product",
            "use --kernels off, and compare with --strategy off",
        )
    if name not in ("auto", *here):
        raise UnavailableError(f"this CPU does not have {name}", f"choose {' or '.join(here)}")
    chosen = SETS[here[-1] if name == "auto" else name]
    if chosen.machine == "x86_64":
        # SSE4a marks AMD's CPUs, for which spans.h uses Winograd's inner product.
        tuning = ["-mtune=native", "-msse4a"] if "sse4a" in cpu().split() else ["-mtune=native"]
        return ["-march=native"] if name == "auto" else [*chosen.flags, *tuning]
    # Every Apple processor has the dot product, and the compiler there knows it.
    return [] if sys.platform == "darwin" else list(chosen.flags)


@cache
def cpu() -> str:
    """Returns the CPU's name and features, as text."""
    try:
        with Path("/proc/cpuinfo").open() as file:
            first_core = iter(lambda: file.readline().strip(), "")
            wanted = ("model name", "CPU part", *_FEATURE_LINES)
            return "\n".join(line for line in first_core if line.startswith(wanted))
    except OSError:
        return f"{platform.machine()} {platform.processor()} {platform.node()}"
