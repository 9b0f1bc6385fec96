"""Chooses the builds of llama.cpp to try: for each backend that suits the GPU, and then for the CPU."""

import re
import sys
from typing import NamedTuple

from draftline.placement import gpus

_NAMES_A_BACKEND = re.compile(r"GGML_(CUDA|HIP|VULKAN|METAL|SYCL|MUSA|OPENCL|CANN)(:\w+)?=")


class Build(NamedTuple):
    target: str
    cmake_args: str


class Choice(NamedTuple):
    builds: list[Build]
    """If one fails, the next is tried."""
    announcement: str


def choose(cmake_args: str) -> Choice:
    """`cmake_args` are the user's. If they turn any GPU backend on or off, they alone decide."""
    if _NAMES_A_BACKEND.search(cmake_args):
        return Choice([Build("your CMAKE_ARGS", cmake_args)], f"Building llama.cpp with {cmake_args}.")

    def adding(argument: str) -> str:
        return f"{cmake_args} {argument}".strip()

    cpu = Build("the CPU", adding("-DGGML_METAL=off" if sys.platform == "darwin" else ""))
    for_the_cpu = "Building llama.cpp for the CPU, which takes a few minutes."
    if not (gpu := gpus.best()):
        return Choice([cpu], f"No GPU was found. {for_the_cpu}")
    if gpu.is_weak:
        return Choice([cpu], f"The {gpu.name} is an integrated one, which gains little. {for_the_cpu}")
    if not (usable := [backend for backend in gpu.backends if backend.has_compiler]):
        fix = f"install {gpu.toolkits}, and run `scripts/setup rebuild`"
        return Choice([cpu], f"There is no compiler for the {gpu.name}. To use it, {fix}.\n{for_the_cpu}")
    first = usable[0]
    return Choice(
        [*(Build(one.name, adding(f"-D{one.option}=on")) for one in usable), cpu],
        f"Found the {gpu.name}. Building llama.cpp for {first.name}, which takes longer than for the CPU.\n"
        f"To do without the GPU, press Ctrl-C and run `CMAKE_ARGS=-D{first.option}=off scripts/setup`.",
    )
