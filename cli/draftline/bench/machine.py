"""Describes the machine and the build for a report, with nothing that names the user or the computer."""

import os
import platform
import re
from dataclasses import dataclass

import draftline
from draftline.backend import devices, gpu_backends, library
from draftline.backend.kernels import instruction_sets, loader
from draftline.backend.kernels.errors import UnavailableError
from draftline.backend.threads import default_threads
from draftline.placement import gpus, kernel_choice, memory
from draftline.placement.placer import Placement
from draftline.reporting import Reporter


@dataclass(frozen=True)
class Machine:
    system: str
    cpu: str
    cores: int
    """Those that draftline uses: no efficiency cores, and within any container's quota."""
    logical_cpus: int
    instruction_sets: list[str]
    memory_bytes: int
    gpus: dict[str, int]
    """The memory of each GPU that llama.cpp can use."""
    unused_gpu: str


@dataclass(frozen=True)
class Build:
    draftline: str
    python: str
    llama_cpp_python: str
    features: str
    gpu_backends: list[str]
    kernels: str
    """Their instruction set, or an empty string if they cannot be used."""
    self_test: str


@dataclass(frozen=True)
class Model:
    architecture: str
    layers: int
    vocabulary: int
    weight_bytes: int
    formats: list[str]
    layers_on_gpu: int
    """The output matrix counts as a layer."""


def this_machine() -> Machine:
    found = devices.local_gpus()
    unused = None if found else gpus.best()
    version = platform.mac_ver()[0] or " ".join(platform.libc_ver())
    return Machine(
        system=f"{platform.system()} on {platform.machine()} ({version.strip() or 'unknown version'})",
        cpu=_cpu_name(),
        cores=default_threads(),
        logical_cpus=os.cpu_count() or 0,
        instruction_sets=instruction_sets.available(),
        memory_bytes=memory.total(),
        gpus={gpu.label: gpu.total for gpu in found},
        unused_gpu=unused.name if unused else "",
    )


def this_build(instruction_set: str, reporter: Reporter) -> Build:
    name, outcome, backends = "", "passed", [*gpu_backends.load()]
    try:
        kernels = loader.load(reporter, instruction_set)
        with reporter.progress("Testing the CPU kernels"):
            loader.check_again(kernels, instruction_set)
        name = kernels.instruction_set
    except UnavailableError as error:
        reporter.note(f"{error.cause}: {error.fix}.")
        outcome = re.sub(r" \(.*[/\\].*", "", error.cause)  # A compiler's or a loader's message has paths.
    versions = draftline.__version__, platform.python_version(), library.VERSION
    return Build(*versions, library.describe_build(), backends, name, outcome)


def model_of(placement: Placement) -> Model:
    header = placement.header
    return Model(
        architecture=header.architecture,
        layers=header.number("block_count"),
        vocabulary=len(header.tokens),
        weight_bytes=header.weight_bytes,
        formats=[name for name, _ in kernel_choice.pass_bytes(header).most_common()],
        layers_on_gpu=placement.offload.count,
    )


def _cpu_name() -> str:
    """A virtual machine may give only a family's name, and Linux on ARM none, so the numbers are added."""
    facts = instruction_sets.cpu_facts()
    numbers = [
        f"{key} {facts[key]}"
        for key in ("cpu family", "model", "CPU implementer", "CPU part")
        if key in facts
    ]
    return ", ".join(filter(None, [facts.get("model name"), *numbers])) or "unknown"
