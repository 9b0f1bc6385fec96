"""Compile the kernels on the user's machine, against the installed ggml, so that the ABI always matches."""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import llama_cpp

from draftline.backend import library
from draftline.backend.threads import default_threads

SOURCES = Path(__file__).parent

# Fused multiply-adds are written out. Left to the compiler, they could differ between two widths.
FLAGS = ("-std=gnu11", "-O2", "-ffp-contract=off", "-fPIC", "-fvisibility=hidden")
_X86, _ARM = ("x86_64", "amd64"), ("aarch64", "arm64")
_FEATURE_LINES = ("flags", "Features")
_SECONDS = 300


class UnavailableError(Exception):
    """The kernels cannot be used here. Both halves fit into a sentence."""

    def __init__(self, cause: str, fix: str = "use --kernels off") -> None:
        super().__init__(cause)
        self.cause, self.fix = cause, fix


def check_machine() -> None:
    machine, words = platform.machine().lower(), set(_cpu().split())
    needed = {"asimddp"} if machine in _ARM else {"avx2", "fma", "f16c"}
    # Where the system lists no features, the compiler is the judge.
    lacking = not words.isdisjoint(_FEATURE_LINES) and not words >= needed
    if os.name != "posix" or machine not in _X86 + _ARM or lacking:
        raise UnavailableError(
            "draftline's kernels need Linux or macOS, on a CPU with AVX2 or with NEON's dot product",
            "use --kernels off, and compare with --strategy off",
        )


def fingerprint() -> str:
    """Changes with anything that a build depends on, except the compiler: one that has gone is no loss."""
    ggml = sorted((path.name, path.stat().st_size) for path in library.folder().glob("*ggml*"))
    digest = hashlib.sha256(repr((FLAGS, llama_cpp.__version__, ggml, _cpu())).encode())
    for path in sorted(SOURCES.glob("*.[ch]")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:20]


def compile_to(target: Path, extra_flags: Sequence[str] = ()) -> None:
    """Object files are left beside `target`."""
    compiler = [*_compiler(), *FLAGS, *native_flags(), *extra_flags, f"-I{_headers()}"]

    def step(*arguments: Path | str) -> None:
        run_step([*compiler, *map(str, arguments)], "they did not compile", "set CC to a recent gcc or clang")

    objects = {source: target.with_name(f"{source.stem}.o") for source in sorted(SOURCES.glob("*.c"))}
    with ThreadPoolExecutor(default_threads()) as pool:
        list(pool.map(lambda source: step("-c", source, "-o", objects[source]), objects))
    # ggml's symbols are left undefined, and bind to the very libraries that llama.cpp has loaded.
    linking = ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []
    step("-shared", *objects.values(), *linking, "-o", target)


def native_flags() -> list[str]:
    if platform.machine().lower() in _X86:
        return ["-march=native"]
    # Every Apple processor has the dot product. Elsewhere, an older compiler may not know this one by name.
    return [] if sys.platform == "darwin" else ["-march=armv8.2-a+dotprod"]


def run_step(command: Sequence[str], failure: str, fix: str) -> None:
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_SECONDS,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        reason = type(error).__name__
    else:
        if done.returncode == 0:
            return
        lines = done.stderr.strip().splitlines() or [f"exit status {done.returncode}"]
        reason = next((line for line in lines if "error" in line.lower()), lines[-1])
    raise UnavailableError(f"draftline's kernels were tried and {failure} ({reason[:300]})", fix)


def _compiler() -> list[str]:
    for words in (shlex.split(os.environ.get("CC", "")), ["cc"], ["gcc"], ["clang"]):
        if words and shutil.which(words[0]):
            return words
    raise UnavailableError(
        "there is no C compiler on the PATH to build draftline's kernels", "install gcc or clang"
    )


def _headers() -> Path:
    package = Path(llama_cpp.__file__).parent
    for folder in (library.folder().parent / "include", package.parent / "include"):
        if (folder / "ggml.h").is_file():
            return folder
    raise UnavailableError("llama-cpp-python came without ggml's headers", "reinstall it from source")


def _cpu() -> str:
    try:
        first_core = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    except OSError:
        return f"{platform.machine()} {platform.processor()} {platform.node()}"
    return "\n".join(
        line
        for line in first_core.splitlines()
        if line.startswith(("model name", "CPU part", *_FEATURE_LINES))
    )
