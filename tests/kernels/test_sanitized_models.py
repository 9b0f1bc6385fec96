"""Runs real passes of tiny models through a build of the kernels with AddressSanitizer and UBSan.

The harness of `test_kernels.py` has no ggml, so only this reaches the planning of a pass and its stages.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.rigs.instruction_sets import SANITIZERS, compiler_with

CASES = (
    "tests/kernels/test_kernels_in_models.py",
    "tests/backend/test_shared_cache.py",
    "tests/backend/test_trees.py",
    "tests/backend/test_windows.py::test_texts_that_grow_branch_and_go_back_have_the_bits_of_a_whole_cache[gemma4-16-3]",
    "tests/rpc/test_workers.py::test_a_cpu_worker_on_our_kernels_gives_the_same_bits_with_any_draft[gemma3]",
)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it preloads GCC's runtime")
def test_the_tests_of_whole_models_pass_on_a_sanitized_build(kernels, tmp_path):
    # Python itself is not instrumented, so the runtime is preloaded, with the C++ library that it intercepts.
    runtimes = [
        subprocess.check_output(["cc", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    environment = os.environ | {
        "CC": compiler_with(SANITIZERS, tmp_path),
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0",
        "UBSAN_OPTIONS": "print_stacktrace=1",
    }
    # With an empty cache of its own, that run builds the kernels again.
    own = ["-o", f"cache_dir={tmp_path / 'cache'}", f"--basetemp={tmp_path / 'files'}"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-qxs", *own, "-k", "not close_to_f16 or Q4_K_M", *CASES],
        cwd=Path(__file__).parents[2],
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == 0, done.stdout
    (built,) = (tmp_path / "cache").rglob("*.so")
    assert b"__asan_report" in built.read_bytes()
    assert b"__ubsan_handle" in built.read_bytes()
