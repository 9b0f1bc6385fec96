"""Builds of the kernels for each instruction set, native or emulated, and with sanitizers."""

import os
import platform
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from draftline.backend.kernels import build

HARNESS = Path(__file__).parents[1] / "backend" / "harness"
WARNINGS = ["-Wall", "-Wextra", "-Wshadow", "-Werror"]
# Instrumented or emulated, the kernels take many minutes to compile if everything is inlined.
QUICKLY = ["-O1", "-Dalways_inline=unused", "-fno-inline"]
SANITIZERS = [*QUICKLY, "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512vnni"]
NEON = ["-march=armv8.2-a+dotprod"]


def need(found, package):
    """CI installs these. A contributor who has not is told what was not checked."""
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs Debian's {package}")


def has(feature):
    info = Path("/proc/cpuinfo")
    return info.exists() and feature in info.read_text().split()


def toolchain(machine, emulate=False):
    """The compiler, and the words that run what it makes."""
    if platform.machine() == machine and not emulate:
        return ["cc"], []
    compiler, emulator = f"{machine}-linux-gnu-gcc", f"qemu-{machine}"
    need(shutil.which(compiler), f"gcc-{machine.replace('_', '-')}-linux-gnu")
    need(shutil.which(emulator), "qemu-user")
    return [compiler, "-static"], [emulator, "-cpu", "max"]


def recipe(name):
    if name == "neon":
        compiler, runner = toolchain("aarch64", emulate=not has("asimddp"))
        return [*compiler, *NEON, *WARNINGS], runner
    if name == "avx2":
        compiler, runner = toolchain("x86_64", emulate=not has("avx2"))
        return [*compiler, *AVX2, *WARNINGS], runner
    if name == "sanitized":
        return ["cc", *build.native_flags(), *SANITIZERS], []
    if has("avx512_vnni"):
        return ["cc", *AVX512, *WARNINGS], []
    need(Path("/usr/include/simde").is_dir(), "libsimde-dev")
    return ["cc", *QUICKLY, "-w", "-DDRAFTLINE_AVX512", f"-I{HARNESS / 'emulated'}"], []


def compile_all(compiler, folder):
    sources = [path for path in build.SOURCES.glob("*.c") if path.name != "hook.c"] + [HARNESS / "main.c"]
    command = [compiler[0], *build.FLAGS, *compiler[1:], f"-I{build.SOURCES}", "-c"]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda source: subprocess.run([*command, source], cwd=folder, check=True), sources))


class Harness:
    """The calls of `probe`, on a build of its own."""

    def __init__(self, name, folder):
        compiler, runner = recipe(name)
        compile_all(compiler, folder)
        subprocess.run([*compiler, *folder.glob("*.o"), "-pthread", "-lm", "-o", folder / "main"], check=True)
        self._command = [*runner, folder / "main"]

    def product(self, kind, weights, x, threads):
        name = kind.name.replace("Q", "q")
        numbers = (len(weights), x.shape[1], weights.shape[1], len(x))
        return self._run([threads, name, *numbers], [weights, x]).reshape(len(x), -1)

    def attention(self, queries, cache, mask, threads):
        numbers = (*mask.shape, queries.shape[1], *cache[0].shape[1:])
        return self._run([threads, "attention", *numbers], [queries, *cache, mask]).reshape(queries.shape)

    def _run(self, words, arrays):
        data = b"".join(array.tobytes() for array in arrays)
        environment = os.environ | {"ASAN_OPTIONS": "detect_leaks=0"}
        done = subprocess.run(
            [*self._command, *map(str, words)], input=data, capture_output=True, env=environment, timeout=120
        )
        assert done.returncode == 0, done.stderr.decode()
        return np.frombuffer(done.stdout, np.float32)
