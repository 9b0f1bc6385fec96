"""Builds of the kernels for each instruction set, native or emulated, and with sanitizers."""

import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from draftline.backend.kernels import build, codebooks
from draftline.backend.kernels.instruction_sets import SETS, available, cpu, flags_for
from draftline.backend.kernels.reference import PLAIN

HARNESS = Path(__file__).parents[1] / "kernels" / "harness"
KEPT = Path(__file__).parents[2] / ".pytest_cache" / "d"
USERS_OF_GGML = ("backend.c", "fusion.c", "nodes.c", "plan.c")
WARNINGS = ["-Wall", "-Wextra", "-Wshadow", "-Werror"]
# Instrumented or emulated, the kernels take many minutes to compile if everything is inlined.
QUICKLY = ["-O1", "-Dalways_inline=unused", "-fno-inline"]
SANITIZERS = [*QUICKLY, "-g", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]


def need(found, package):
    """CI installs these. A contributor who has not is told what was not checked."""
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {package}: see CONTRIBUTING.md")


def toolchain(machine, emulate=False):
    """The compiler, and the words that run what it makes."""
    if platform.machine() == machine and not emulate:
        return ["cc"], []
    compiler, emulator = f"{machine}-linux-gnu-gcc", f"qemu-{machine}"
    need(shutil.which(compiler), f"gcc-{machine.replace('_', '-')}-linux-gnu")
    need(shutil.which(emulator), "qemu-user")
    return [compiler, "-static"], [emulator, "-cpu", "max"]


def recipe(name):
    if name == "sanitized":
        return ["cc", *flags_for("auto"), *SANITIZERS], []
    machine, _, flags = SETS[name]
    if name in available():
        return ["cc", *flags, *WARNINGS], []
    if name.startswith("avx512"):
        need(Path("/usr/include/simde").is_dir(), "libsimde-dev")
        macros = ["-DEMULATED_AVX512", *["-DEMULATED_VNNI"] * name.endswith("vnni")]
        return ["cc", *QUICKLY, "-w", *macros, f"-I{HARNESS / 'emulated'}"], []
    if name == "avx-vnni":
        compiler, runner = recipe("avx2")
        return [*compiler, "-include", HARNESS / "emulated_vnni.h"], runner
    compiler, runner = toolchain(machine, emulate=True)
    return [*compiler, *flags, *WARNINGS], runner


def compile_all(compiler, folder):
    """These builds take minutes, so each is kept until its compiler, flags or sources change."""
    command = [compiler[0], *build.FLAGS, *compiler[1:], f"-I{build.SOURCES}", "-I.", "-c"]
    inputs = hashlib.sha256(subprocess.check_output([compiler[0], "--version"]) + repr(cpu()).encode())
    for path in sorted([*build.SOURCES.glob("*.[ch]"), *HARNESS.rglob("*.[ch]")]):
        inputs.update(path.read_bytes())
    of_command = KEPT / "harness" / hashlib.sha256(repr(command).encode()).hexdigest()[:16]
    if (kept := of_command / inputs.hexdigest()[:16]).is_dir():
        shutil.copytree(kept, folder, dirs_exist_ok=True)
        return

    sources = [path for path in build.SOURCES.glob("*.c") if path.name not in USERS_OF_GGML]
    codebooks.write_header(folder)
    sources.append(HARNESS / "main.c")
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda source: subprocess.run([*command, source], cwd=folder, check=True), sources))
    shutil.rmtree(of_command, ignore_errors=True)
    shutil.copytree(folder, of_command / "partial").rename(kept)


def compiler_with(flags, folder):
    """A value for $CC that adds `flags` last, and keeps its object files until the sources change."""
    of_flags = KEPT / "objects" / hashlib.sha256(repr(flags).encode()).hexdigest()[:16]
    if not (kept := of_flags / build.fingerprint()).is_dir():
        shutil.rmtree(of_flags, ignore_errors=True)
        kept.mkdir(parents=True)
    (script := folder / "compiler").write_text(
        f"""#!/bin/sh
        for target; do :; done
        kept={shlex.quote(str(kept))}/${{target##*/}}
        [ -e "$kept" ] && exec cp "$kept" "$target"
        cc "$@" {shlex.join(map(str, flags))} || exit
        case $target in *.o) cp "$target" "$kept.$$" && mv "$kept.$$" "$kept";; esac
        """
    )
    script.chmod(0o755)
    return shlex.quote(str(script))


def _in_ggml(kind):
    return kind.name.lower().replace("_k", "_K")


class Harness:
    """The calls of `probe`, on a build of its own."""

    def __init__(self, name, folder):
        compiler, runner = recipe(name)
        compile_all(compiler, folder)
        subprocess.run([*compiler, *folder.glob("*.o"), "-pthread", "-lm", "-o", folder / "main"], check=True)
        self._command, self._process = [*runner, folder / "main"], None

    def product(self, kind, weights, x, threads, chosen=None):
        *experts, rows, row_bytes = weights.shape
        words = [threads, _in_ggml(kind), rows, x.shape[-1], row_bytes, len(x)]
        if chosen is None:
            return self._run(words, [weights, x]).reshape(len(x), rows)
        words += [*experts, chosen.shape[1], x.shape[1]]
        return self._run(words, [weights, x, chosen]).reshape(*chosen.shape, rows)

    def attention(self, queries, cache, mask, threads, variant=PLAIN):
        sinks = [] if variant.sinks is None else [variant.sinks]
        quantized = cache[0].dtype == np.uint8
        numbers = [part.shape[2] // 34 * 32 if quantized else part.shape[2] for part in cache]
        sizes = (*mask.shape, queries.shape[1], cache[0].shape[1], *numbers)
        words = [threads, "attention", *sizes, variant.soft_cap, variant.max_bias, len(sinks), int(quantized)]
        return self._run(words, [queries, *cache, mask, *sinks]).reshape(*queries.shape[:2], -1)

    def row_op(self, kind, a, b, rotated=0, by_halves=False):
        """`kind` is a name in row_ops.h. The operation's own number is 0.25."""
        kinds = re.search(r"enum \{([^}]*)\} op_kind", (build.SOURCES / "row_ops.h").read_text())[1]
        number = re.findall(r"\w+", kinds).index(kind)
        return self._run([1, "op", number, *a.shape, rotated, int(by_halves)], [a, b]).reshape(a.shape)

    def close(self):
        if self._process:
            process, self._process = self._process, None
            _, errors = process.communicate()
            assert process.returncode == 0, errors.decode()

    def _run(self, words, arrays):
        """One process takes all calls, because an emulator translates the code again in each new one."""
        self._process = self._process or subprocess.Popen(
            self._command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            env=os.environ | {"ASAN_OPTIONS": "detect_leaks=0"},
        )
        line = f"{' '.join(map(str, words))}\n".encode()
        self._process.stdin.write(b"".join([line, *(array.tobytes() for array in arrays)]))
        self._process.stdin.flush()
        if not (size := self._process.stdout.readline()):
            self.close()
        return np.frombuffer(self._process.stdout.read(int(size)), np.float32)
