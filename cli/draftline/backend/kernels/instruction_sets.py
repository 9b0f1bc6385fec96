"""Lists the instruction sets that the kernels can be built for, and finds those that this CPU has."""

import platform
import sys
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

from draftline.backend.kernels.errors import UnavailableError
from draftline.storage import mac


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


class Prebuilt(NamedTuple):
    """One of the builds in a platform wheel."""

    instruction_set: str
    tuning: str | None = None
    """The CPU that the compiler orders the instructions for. It runs on the others too."""
    for_amd: bool = False

    @property
    def name(self) -> str:
        return self.instruction_set + "-amd" * self.for_amd

    @property
    def flags(self) -> list[str]:
        tuning = [f"-mtune={self.tuning}"] if self.tuning else []
        return [*_flags_of(self.instruction_set), *tuning, *["-msse4a"] * self.for_amd]


PREBUILT = (
    Prebuilt("avx2", "skylake"),
    Prebuilt("avx2", "znver2", for_amd=True),
    Prebuilt("avx-vnni", "alderlake"),
    Prebuilt("avx512", "skylake-avx512"),
    Prebuilt("avx512-vnni", "icelake-server"),
    Prebuilt("avx512-vnni", "znver3", for_amd=True),
    Prebuilt("neon"),
    Prebuilt("neon-i8mm"),
)
"""Where an AMD CPU can use two, the later one is better."""

_FEATURE_LINES = ("flags", "Features")
_MAC_FEATURES = {
    "hw.optional.arm.FEAT_DotProd": "asimddp",
    "hw.optional.arm.FEAT_I8MM": "i8mm",
    "hw.optional.avx2_0": "avx2",
    "hw.optional.fma": "fma",
    "hw.optional.f16c": "f16c",
}


def of_this_machine() -> list[str]:
    """Returns the sets of this kind of machine, whether or not this CPU has them."""
    machine = platform.machine().replace("arm64", "aarch64")
    return [name for name, one in SETS.items() if one.machine == machine]


def available() -> list[str]:
    """Returns this CPU's sets. If the system lists no features, it returns only the baseline."""
    names, words = of_this_machine(), set(cpu().split())
    if words.isdisjoint(_FEATURE_LINES):
        return names[:1]
    return [name for name in names if SETS[name].features <= words]


def runs_here(build: Prebuilt) -> bool:
    return build.instruction_set in available() and (_is_amd() or not build.for_amd)


def prebuilt_for(name: str) -> Prebuilt:
    """Returns the build of a set that suits this CPU best. `auto` is the best set that it has."""
    chosen = _checked(name)
    return [one for one in PREBUILT if one.instruction_set == chosen and runs_here(one)][-1]


def flags_for(name: str) -> list[str]:
    """Returns the compiler's flags for a set. `auto` is the best that both the CPU and the compiler have."""
    if SETS[chosen := _checked(name)].machine != "x86_64":
        return _flags_of(chosen)
    if name == "auto":
        return ["-march=native"]
    return [*_flags_of(chosen), "-mtune=native", *["-msse4a"] * _is_amd()]


def _checked(name: str) -> str:
    if not (here := available()):
        raise UnavailableError(
            "draftline's kernels need Linux or macOS, on a CPU with AVX2 or with NEON's dot product",
            "use --kernels off, and compare with --strategy off",
        )
    if name not in ("auto", *here):
        raise UnavailableError(f"this CPU does not have {name}", f"choose {' or '.join(here)}")
    return here[-1] if name == "auto" else name


def _flags_of(name: str) -> list[str]:
    # Every Apple processor has the dot product, and the compiler there knows it.
    return [] if (sys.platform, name) == ("darwin", "neon") else list(SETS[name].flags)


def _is_amd() -> bool:
    """SSE4a marks AMD's CPUs, for which spans.h uses Winograd's inner product."""
    return "sse4a" in cpu().split()


def cpu() -> str:
    """Returns the CPU's name and features, as text."""
    wanted = ("model name", "CPU part", *_FEATURE_LINES)
    return "\n".join(f"{key} : {value}" for key, value in cpu_facts().items() if key in wanted)


@cache
def cpu_facts() -> dict[str, str]:
    """Returns what Linux says of the first core, or the same facts of a Mac under Linux's names."""
    if sys.platform == "darwin":
        return _facts_of_a_mac()
    with suppress(OSError), Path("/proc/cpuinfo").open() as file:
        first_core = (line.partition(":") for line in iter(lambda: file.readline().strip(), ""))
        return {key.strip(): value.strip() for key, _, value in first_core}
    return {}


def _facts_of_a_mac() -> dict[str, str]:
    known = mac.sysctl("machdep.cpu.brand_string", *_MAC_FEATURES)
    features = " ".join(name for key, name in _MAC_FEATURES.items() if known.get(key) == "1")
    return {"model name": known.get("machdep.cpu.brand_string", "")} | ({"flags": features} if known else {})
