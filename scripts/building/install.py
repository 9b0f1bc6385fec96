"""Fills the virtual environment that runs it. While llama.cpp builds, the packages and the models arrive.

It takes the arguments of scripts/setup.
"""

import os
import re
import signal
import sys
import sysconfig
import tempfile
import zipfile
from collections.abc import Sequence
from importlib import metadata
from itertools import pairwise
from pathlib import Path

from building.choice import Build, choose
from building.jobs import Job, Jobs
from building.project import LLAMA, ROOT, other_requirements
from draftline.placement import gpus

_LOGS = Path(sys.prefix)
_PIP = [sys.executable, "-m", "pip"]
# Python compiles the few modules that a command imports, unless it is told to write none.
_INSTALL = [*_PIP, "install", "--compile" if os.environ.get("PYTHONDONTWRITEBYTECODE") else "--no-compile"]
_KERNELS = (
    "from draftline import Reporter; from draftline.backend.kernels import loader; loader.load(Reporter())"
)


def main(mode: str = "", *run_arguments: str) -> None:
    record = _LOGS / "cmake-args.txt"  # scripts/setup reads it too.
    built_with = record.read_text(encoding="utf-8") if record.exists() else ""
    cmake_args = os.environ.get("CMAKE_ARGS", built_with)
    is_asked = mode == "rebuild" or cmake_args != built_with
    must_build = is_asked or not _is_installed() or (mode == "dev" and _lacks_rpc(cmake_args))
    builds: list[Build] = []
    if must_build:
        builds, announcement = choose(cmake_args)
        if not (cmake_args or built_with):
            _refuse_to_lose_a_gpu(builds)
        _say(announcement)
    _say("Installing draftline and its dependencies into .venv")
    with tempfile.TemporaryDirectory() as wheels, Jobs(_LOGS) as jobs:
        # pip's cache does not know what a build was made with.
        is_cached = not (is_asked or any(one.cmake_args for one in builds))
        build = start_build(jobs, wheels, builds[0], is_cached) if builds else None
        _install(jobs, *other_requirements(dev=mode == "dev"))
        _install(jobs, "--no-deps", "--editable", str(ROOT))
        if not build:
            _install(jobs, LLAMA)  # An interrupted set-up may have left it without its own dependencies.
            return
        download = _prefetch(jobs, "download", run_arguments) if mode == "run" else None
        for tried, instead in pairwise(builds):
            if jobs.wait(build):
                break
            log = build.log.rename(_LOGS / f"build-{tried.target.lower()}.log")
            _say(f"The build for {tried.target} failed ({_first_error(log)}). Its whole log is {log}.")
            _say(f"Building for {instead.target} instead. `scripts/setup rebuild` tries again.")
            build = start_build(jobs, wheels, instead, is_cached=False)
        wheel = _built(jobs, build, wheels)
        # pip may have taken an earlier build from its cache, and workers need RPC.
        if is_cached and not any("libggml-rpc" in name for name in _names_in(wheel)):
            wheel.unlink()
            wheel = _built(jobs, start_build(jobs, wheels, builds[0], is_cached=False), wheels)
        _install(jobs, "--force-reinstall", "--no-deps", str(wheel))
        record.write_text(cmake_args, encoding="utf-8")
        _install(jobs, str(wheel))  # Its own dependencies.
        if download:
            kernels = jobs.start("kernels", "Building the kernels", [sys.executable, "-P", "-c", _KERNELS])
            if jobs.wait(download):
                jobs.wait(_prefetch(jobs, "convert", run_arguments))
            jobs.wait(kernels)


def _prefetch(jobs: Jobs, stage: str, run_arguments: Sequence[str]) -> Job:
    """If it fails, or the kernels do, the run itself tries again and explains what is wrong."""
    command = [sys.executable, "-P", "-m", "building.prefetch", stage, *run_arguments]
    return jobs.start(stage, "Finding the models", command)


def start_build(jobs: Jobs, wheels: str, build: Build, is_cached: bool) -> Job:
    anew = [] if is_cached else ["--no-cache-dir", "--no-binary", "llama-cpp-python"]
    command = [*_PIP, "wheel", "--verbose", "--no-deps", "--wheel-dir", wheels, *anew, LLAMA]
    # Not in CMAKE_ARGS, which is split at spaces.
    defines = [f"CMAKE_PROJECT_INCLUDE={ROOT}/scripts/quick.cmake", os.environ.get("SKBUILD_CMAKE_DEFINE")]
    joined = ";".join(filter(None, defines))
    variables = {"SKBUILD_CMAKE_DEFINE": joined, "CMAKE_ARGS": build.cmake_args}
    return jobs.start("build", "Building llama.cpp", command, PATH=gpus.path_with_toolkits(), **variables)


def _first_error(log: Path) -> str:
    """Returns CMake's first message, which starts on the line after its heading, or a compiler's."""
    text = log.read_text(encoding="utf-8")
    found = re.search(
        r"(?s:CMake Error at .*?\n(.+?)(?:\.\s|Call Stack|\Z))|(?i:(?:error|fatal) *: .+)", text
    )
    return " ".join((found[1] or found[0]).split())[:200].rstrip(".:") if found else "it gave no reason"


def _built(jobs: Jobs, build: Job, wheels: str) -> Path:
    _finish(jobs, build, "llama.cpp could not be built", "a network and a C/C++ compiler")
    return next(Path(wheels).glob("*.whl"))


def _install(jobs: Jobs, *arguments: str) -> None:
    job = jobs.start("setup", "Installing packages", [*_INSTALL, *arguments])
    _finish(jobs, job, "the installation failed", "a network")


def _finish(jobs: Jobs, job: Job, failure: str, needs: str) -> None:
    if not jobs.wait(job):
        _say("\n".join(line[:300] for line in job.log.read_text(encoding="utf-8").splitlines()[-25:]))
        sys.exit(f"Error: {failure} (the whole log is {job.log}): it needs {needs}.")


def _names_in(wheel: Path) -> list[str]:
    with zipfile.ZipFile(wheel) as archive:
        return archive.namelist()


def _is_installed() -> bool:
    versions = [one.version.partition("+")[0] for one in metadata.distributions(name="llama_cpp_python")]
    return LLAMA.partition("==")[2] in versions and _has_library("llama")


def _lacks_rpc(cmake_args: str) -> bool:
    return "GGML_RPC" not in cmake_args and not _has_library("ggml-rpc")


def _has_library(name: str) -> bool:
    return any(Path(sysconfig.get_path("platlib"), "llama_cpp/lib").glob(f"lib{name}.*"))


def _refuse_to_lose_a_gpu(builds: Sequence[Build]) -> None:
    """For a build that was installed by hand, or whose GPU or compiler is not to be found just now."""
    for backend in ("cuda", "hip", "vulkan", "sycl"):
        option = f"-DGGML_{backend.upper()}"
        if _has_library(f"ggml-{backend}") and not any(option in one.cmake_args for one in builds):
            sys.exit(
                f"Error: llama.cpp has to be built again, and would lose its {backend} backend: "
                f"set CMAKE_ARGS to {option}=on to keep it, or to {option}=off."
            )


def _say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, lambda number, _: sys.exit(128 + number))
    main(*sys.argv[1:])
