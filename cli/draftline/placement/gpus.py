"""Finds this machine's GPUs without llama.cpp, and says which of its backends could be built for them.

scripts/setup uses this before anything is installed, so it imports only the standard library.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from draftline.storage import mac

_LEAST_OWN_MEMORY = 3 * 2**30
"""An AMD GPU with less memory than this is taken to be part of the CPU."""
_USUAL_HOMES = "/usr/local/cuda", "/opt/cuda", "/opt/rocm"
_INTEL_INTEGRATED = "0000:00:02.0"  # Its address on the PCI bus is always this.


class Backend(NamedTuple):
    name: str
    library: str
    """What follows `libggml-` in the name of its library."""
    compiler: str
    toolkit: str
    """What to install for that compiler."""
    hidden_by: tuple[str, str]
    """An environment variable, and the value with which it hides every GPU from this backend."""

    @property
    def option(self) -> str:
        return f"GGML_{self.library.upper()}"

    @property
    def has_compiler(self) -> bool:
        return shutil.which(self.compiler, path=path_with_toolkits()) is not None


CUDA = Backend("CUDA", "cuda", "nvcc", "NVIDIA's CUDA Toolkit", ("CUDA_VISIBLE_DEVICES", ""))
ROCM = Backend("ROCm", "hip", "hipconfig", "ROCm 6.3 or newer", ("HIP_VISIBLE_DEVICES", "-1"))
VULKAN = Backend(
    "Vulkan",
    "vulkan",
    "glslc",
    "the Vulkan SDK (since Debian 13 and Ubuntu 24.04: glslc, libvulkan-dev and spirv-headers)",
    ("GGML_VK_VISIBLE_DEVICES", ""),
)
METAL = Backend(
    "Metal", "metal", "clang", "Apple's tools (`xcode-select --install`)", ("GGML_METAL_DEVICES", "0")
)
BACKENDS = CUDA, ROCM, VULKAN, METAL


class Gpu(NamedTuple):
    name: str
    backends: tuple[Backend, ...]
    """The fastest comes first."""
    is_weak: bool = False
    """Whether it is part of an Intel or AMD CPU. It then reads weights no faster than the CPU does."""

    @property
    def toolkits(self) -> str:
        return ", or ".join(backend.toolkit for backend in self.backends)


def best(root: Path = Path("/")) -> Gpu | None:
    """Returns the GPU that is most worth building for. One that the user has hidden does not count."""
    found = _apple() if sys.platform == "darwin" else [*_nvidia(), *_with_render_nodes(root)]
    shown = [gpu for gpu in found if not any(_is_hidden(backend) for backend in gpu.backends)]
    return min(shown, key=lambda gpu: gpu.is_weak, default=None)


def path_with_toolkits() -> str:
    """Returns PATH, followed by the folders that the toolkits' installers leave out of it."""
    homes = [os.environ.get(name) for name in ("CUDA_HOME", "CUDA_PATH", "ROCM_PATH", "VULKAN_SDK")]
    folders = (f"{home}/bin" for home in (*homes, *_USUAL_HOMES) if home)
    return os.pathsep.join([os.environ.get("PATH", os.defpath), *folders])


def _is_hidden(backend: Backend) -> bool:
    name, value = backend.hidden_by
    return os.environ.get(name) in (value, "-1")


def _apple() -> list[Gpu]:
    """llama.cpp's Metal backend is made for Apple's own chips, not for the GPUs of Intel Macs."""
    return [
        Gpu(chip, (METAL,)) for chip in mac.sysctl("machdep.cpu.brand_string").values() if "Apple" in chip
    ]


def _nvidia() -> list[Gpu]:
    """Asks the driver, which answers in WSL and in containers too."""
    return [
        Gpu(name, (CUDA, VULKAN))
        for name in _lines("nvidia-smi", "--query-gpu=name", "--format=csv,noheader")
    ]


def _with_render_nodes(root: Path) -> list[Gpu]:
    """Goes by /dev, as a container sees all of its host's GPUs in /sys."""
    found = []
    for node in sorted(root.glob("dev/dri/renderD*")):
        device = root / "sys/class/drm" / node.name / "device"
        if (vendor := _text(device / "vendor")) == "0x1002":
            is_weak = int(_text(device / "mem_info_vram_total") or 0) < _LEAST_OWN_MEMORY
            can_compute = (root / "dev/kfd").exists() and not is_weak
            found.append(Gpu("AMD GPU", (ROCM, VULKAN) if can_compute else (VULKAN,), is_weak))
        elif vendor == "0x8086":
            found.append(Gpu("Intel GPU", (VULKAN,), device.resolve().name == _INTEL_INTEGRATED))
    return found


def _text(file: Path) -> str:
    try:
        return file.read_text().strip()
    except OSError:
        return ""


def _lines(*command: str) -> list[str]:
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=20, check=True
        )
    except (OSError, subprocess.SubprocessError):
        return []
    return done.stdout.strip().splitlines()
