"""A GPU that the build cannot use is named, with the command that mends that."""

import subprocess
import sys

import pytest

from draftline.backend import gpu_backends, library
from tests.rigs.in_process import draftline, json_of


@pytest.fixture
def device_row(main_gguf, kernels, monkeypatch):
    gpu_backends.load()  # While this machine's own GPU is still hidden.

    def check(*options, built=None):
        monkeypatch.setattr(gpu_backends, "load", lambda: built or {})
        (row,) = (
            one for one in json_of("check", "-m", main_gguf, *options)["checks"] if one["name"] == "device"
        )
        return row["status"], row["reason"]

    return check


def test_a_build_for_the_cpu(device_row, machine, monkeypatch, tmp_path):
    assert device_row() == ("ok", "The CPU, as no GPU was found.")
    machine.has_nvidia()
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    status, reason = device_row()
    assert status == "warning"
    assert "cannot use the NVIDIA GeForce RTX 4070: install NVIDIA's CUDA Toolkit, then run `" in reason
    assert f"`CMAKE_ARGS=-DGGML_CUDA=on {sys.executable} -m pip install --force-reinstall" in reason
    machine.has("glslc")
    (tmp_path / "uv-receipt.toml").touch()
    assert ": run `CMAKE_ARGS=-DGGML_VULKAN=on uv pip install --python " in device_row()[1]
    (tmp_path / ".draftline-ready").touch()
    assert f"`CMAKE_ARGS=-DGGML_VULKAN=on {tmp_path.parent}/scripts/setup rebuild`" in device_row()[1]
    (tmp_path / "cmake-args.txt").write_text("-DGGML_VULKAN=off -DA=1")
    assert "`CMAKE_ARGS='-DA=1 -DGGML_VULKAN=on' " in device_row()[1]


def test_an_integrated_gpu_is_no_cause_for_a_warning(device_row, machine):
    machine.has_card("0x8086", "0000:00:02.0")
    status, reason = device_row()
    assert (status, "To try it all the same" in reason) == ("ok", True)


def test_a_run_says_so_only_if_the_build_was_made_for_the_gpu(device_row, machine, main_gguf):
    def notes(*options):
        return draftline("run", "Hi", "-m", main_gguf, "-n", 1, *options).stderr

    machine.has_nvidia()
    device_row()
    assert ("4070" in notes(), "4070" in notes("-ngl", 9)) == (False, True)
    status, reason = device_row(built={"cuda": "libcudart.so.13: not found"})
    assert (status, "CUDA backend cannot be loaded (libcudart.so.13: not found)" in reason) == (
        "warning",
        True,
    )
    assert ("libcudart" in notes(), "libcudart" in notes("-ngl", 0)) == (True, False)


@pytest.mark.skipif(sys.platform != "linux", reason="it links as GNU's linker does, and a Mac has no CUDA")
def test_a_plugin_whose_driver_is_missing_gives_the_reason(tmp_path, monkeypatch):
    library.start()
    empty = ["cc", "-shared", "-xc", "/dev/null", "-xnone", "-Wl,--no-as-needed"]
    subprocess.run([*empty, "-Wl,-soname,libcuda.so.0", "-o", tmp_path / "driver.so"], check=True)
    subprocess.run([*empty, tmp_path / "driver.so", "-o", tmp_path / "libggml-cuda.so"], check=True)
    monkeypatch.setattr(library, "folder", lambda: tmp_path)
    assert gpu_backends.load.__wrapped__()["cuda"].startswith("libcuda.so.0: cannot open")
