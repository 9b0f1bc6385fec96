"""A second llama.cpp, which is as like a Mac's as Linux allows: clang, libc++, no OpenMP, BLAS, and a GPU.

The GPU is Vulkan's, on Mesa's software driver. VULKAN_SDK and VK_ICD_FILENAMES may say where the headers and
that driver are.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

from filelock import FileLock

from building.choice import Build
from building.install import start_build
from building.jobs import Jobs
from building.project import LLAMA, ROOT
from tests.rigs.instruction_sets import need

_CMAKE_ARGS = (
    "-DCMAKE_C_COMPILER=clang -DCMAKE_CXX_COMPILER=clang++ -DCMAKE_CXX_FLAGS=-stdlib=libc++ "
    "-DGGML_OPENMP=off -DGGML_BLAS=on -DGGML_BLAS_VENDOR=OpenBLAS -DGGML_VULKAN=on"
)


def libraries(cache):
    """Builds it as scripts/setup would, which takes five minutes on two cores. It is kept in `cache`."""
    need(sys.platform == "linux" and shutil.which("clang++"), "clang")
    need([*Path("/usr/include").glob("c++/v1")], "libc++-dev and libc++abi-dev")
    need([*Path("/usr/include").glob("*/openblas_config.h")], "libopenblas-dev")
    need(shutil.which("glslc") and _driver(), "glslc, libvulkan-dev, spirv-headers and mesa-vulkan-drivers")
    recipe = [LLAMA, _CMAKE_ARGS, *(path.read_text() for path in sorted(ROOT.glob("scripts/*.cmake")))]
    # It is built for this very CPU.
    recipe += [line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("flags")][
        :1
    ]
    kept = cache / hashlib.sha256(repr(recipe).encode()).hexdigest()[:12]
    with FileLock(cache / "lock"), tempfile.TemporaryDirectory(dir=cache) as work:
        if not kept.is_dir():
            with Jobs(Path(work)) as jobs:
                job = start_build(jobs, work, Build("the tests", _CMAKE_ARGS), is_cached=False)
                assert jobs.wait(job), job.log.read_text()[-5000:]
            with zipfile.ZipFile(*Path(work).glob("*.whl")) as wheel:
                wheel.extractall(Path(work, "unpacked"))
            Path(work, "unpacked").rename(kept)
    return kept / "llama_cpp/lib"


def run_tests(cache, *arguments, on_gpu):
    environment = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST_")}
    environment |= {"LLAMA_CPP_LIB_PATH": str(libraries(cache)), "CC": "clang"}
    if on_gpu:
        environment |= {
            "DRAFTLINE_TESTS_GPU": "1",
            "GGML_VK_VISIBLE_DEVICES": "0",
            "VK_ICD_FILENAMES": _driver(),
        }
        environment["MESA_SHADER_CACHE_DIR"] = str(cache / "shaders")  # Each takes seconds to compile.
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-m", "not slow", *arguments]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-20_000:] + done.stderr[-2000:]


def _driver():
    usual = sorted(Path("/usr/share/vulkan/icd.d").glob("lvp_icd*.json"))
    return os.environ.get("VK_ICD_FILENAMES") or (usual and str(usual[0]))
