"""Which build scripts/setup chooses for a machine."""

import subprocess
import sys

import pytest

from building.choice import choose
from building.project import ROOT

AMD, INTEL = "0x1002", "0x8086"
RADEON, APU = (AMD, "0000:03:00.0", 16, True), (AMD, "0000:c1:00.0", 0.5, True)
ARC, UHD = (INTEL, "0000:04:00.0"), (INTEL, "0000:00:02.0")


def targets(cmake_args=""):
    return [build.target for build in choose(cmake_args).builds]


@pytest.mark.parametrize(
    ("cards", "programs", "expected", "words"),
    [
        ([], ["nvcc", "glslc"], [], "No GPU was found."),
        ([RADEON], ["hipconfig", "glslc"], ["ROCm", "Vulkan"], "Found the AMD GPU."),
        ([RADEON[:3]], ["hipconfig", "glslc"], ["Vulkan"], "for Vulkan"),
        ([RADEON], ["nvcc"], [], "install ROCm 6.3 or newer, or the Vulkan SDK"),
        ([UHD, ARC], ["glslc"], ["Vulkan"], "Found the Intel GPU."),
        ([UHD], ["glslc"], [], "is an integrated one"),
        ([APU], ["hipconfig", "glslc"], [], "is an integrated one"),
        ([("0x1234", "0000:00:01.0")], ["glslc"], [], "No GPU was found."),
    ],
)
def test_by_the_cards_and_the_toolkits(machine, cards, programs, expected, words):
    for card in cards:
        machine.has_card(*card)
    for program in programs:
        machine.has(program)
    assert targets() == [*expected, "the CPU"]
    assert words in choose("").announcement


def test_nvidia_goes_before_the_integrated_gpu_unless_the_user_says_otherwise(machine, monkeypatch):
    machine.has_card(*UHD)
    machine.has_nvidia()
    machine.has("nvcc")
    assert [one.cmake_args for one in choose("-DA=1").builds] == ["-DA=1 -DGGML_CUDA=on", "-DA=1"]
    assert targets("-DGGML_CUDA_FA=off") == ["CUDA", "the CPU"]
    assert [one.cmake_args for one in choose("-DGGML_CUDA=off").builds] == ["-DGGML_CUDA=off"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    assert targets() == ["CUDA", "the CPU"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert targets() == ["the CPU"]


@pytest.mark.parametrize(
    ("chip", "expected"),
    [("Apple M2", ["-DGGML_METAL=on", "-DGGML_METAL=off"]), ("Intel(R) Core(TM) i9", ["-DGGML_METAL=off"])],
)
def test_metal_is_for_apples_own_chips(machine, monkeypatch, chip, expected):
    machine.has("sysctl", f"echo 'machdep.cpu.brand_string: {chip}'")
    machine.has("clang")
    monkeypatch.setattr(sys, "platform", "darwin")
    assert [one.cmake_args for one in choose("").builds] == expected


def test_choosing_needs_nothing_installed():
    paths = [str(ROOT / "scripts"), str(ROOT / "cli")]
    program = f"import sys; sys.path[:0] = {paths}; from building import install; install.choose('')"
    subprocess.run([sys.executable, "-I", "-S", "-c", program], check=True)
