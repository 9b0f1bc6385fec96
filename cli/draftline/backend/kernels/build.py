"""Compiles the kernels against the installed ggml, so that the ABI always matches, and tests a build."""

import hashlib
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import llama_cpp

from draftline.backend import library
from draftline.backend.kernels import codebooks
from draftline.backend.kernels.errors import UnavailableError
from draftline.backend.kernels.instruction_sets import cpu, flags_for
from draftline.backend.threads import default_threads

SOURCES = Path(__file__).parent

FORMATS = tuple(name.upper() for name in re.findall(r"\bX\((\w+)\)", (SOURCES / "formats.c").read_text()))
"""The weight formats that the matrix kernel covers, as GGUF names them."""

# Fused multiply-adds are explicit in the C. The compiler's own could differ between two pass widths.
FLAGS = ("-std=gnu11", "-O2", "-ffp-contract=off", "-fPIC", "-fvisibility=hidden")
_SECONDS = 300


def fingerprint(instruction_set: str = "auto") -> str:
    """Hashes all that a build depends on, except the compiler: a build outlives the compiler that made it."""
    ggml = sorted((path.name, path.stat().st_size) for path in library.folder().glob("*ggml*"))
    digest = hashlib.sha256(repr((FLAGS, flags_for(instruction_set), library.VERSION, ggml, cpu())).encode())
    for path in sorted(SOURCES.glob("*.[ch]")):
        digest.update(path.read_bytes())
    return digest.hexdigest()[:20]


def compile_to(target: Path, cpu_flags: Sequence[str]) -> None:
    """Compiles the kernels into the shared library `target`, and leaves the object files beside it."""
    compiler = [*_compiler(), *FLAGS, *cpu_flags, f"-I{_headers()}", f"-I{target.parent}"]
    codebooks.write_header(target.parent)

    def step(*arguments: Path | str) -> None:
        _run([*compiler, *map(str, arguments)], "they did not compile", "set CC to a recent gcc or clang")

    objects = {source: target.with_name(f"{source.stem}.o") for source in sorted(SOURCES.glob("*.c"))}
    with ThreadPoolExecutor(default_threads()) as pool:
        list(pool.map(lambda source: step("-c", source, "-o", objects[source]), objects))
    step("-shared", *objects.values(), *linking_flags(), "-o", target)


def linking_flags() -> list[str]:
    """ggml's symbols are left undefined, and bind to the very libraries that llama.cpp has loaded."""
    return ["-undefined", "dynamic_lookup"] if sys.platform == "darwin" else []


def self_test(built: Path) -> None:
    """Runs in a child process, so that even a crash is only a failed test."""
    test = [sys.executable, "-P", "-m", f"{__package__}.selftest", str(built)]
    _run(test, "they failed their self-test", "please report this, and use --kernels off")


def _run(command: Sequence[str], failure: str, fix: str) -> None:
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
    try:
        chosen = shlex.split(os.environ.get("CC", ""))
    except ValueError:
        raise UnavailableError("CC has a quote that is not closed", "correct it") from None
    for words in (chosen, ["cc"], ["gcc"], ["clang"]):
        if words and shutil.which(words[0]):
            return words
    raise UnavailableError(
        "there is no C compiler on the PATH to build draftline's kernels", "install gcc or clang"
    )


def _headers() -> Path:
    for folder in (library.folder().parent / "include", Path(llama_cpp.__file__).parents[1] / "include"):
        if (folder / "ggml.h").is_file():
            return folder
    raise UnavailableError("llama-cpp-python came without ggml's headers", "reinstall it from source")
