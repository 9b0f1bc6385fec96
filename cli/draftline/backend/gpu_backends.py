"""Opens the GPU backends that were built as plug-ins, so that one whose driver is missing stops nothing."""

import ctypes
import os
from functools import cache

from draftline.backend import library
from draftline.errors import brief

_REGISTERED_AS = {"cuda": b"CUDA", "hip": b"ROCm", "vulkan": b"Vulkan", "metal": b"MTL"}


@cache
def load() -> dict[str, str]:
    """Returns the GPU backends of this build, each with any error that it met as it started."""
    library.start()
    errors = {}
    for name, registered_as in _REGISTERED_AS.items():
        for path in library.folder().glob(f"libggml-{name}.*"):
            # llama.cpp heeds this variable only for a backend that is linked in.
            if path.suffix in (".so", ".dylib") and not (
                name == "vulkan" and "GGML_DISABLE_VULKAN" in os.environ
            ):
                is_loaded = library.call("backend_reg_by_name", registered_as)
                errors[name] = "" if is_loaded else _open(os.fspath(path))
    return errors


def _open(path: str) -> str:
    try:
        plugin = ctypes.CDLL(path)
    except OSError as error:
        return brief(error).removeprefix(f"{path}: ")
    # A backend that is linked in has no entry point. It is unregistered only if it has failed to start.
    if not (hasattr(plugin, "ggml_backend_init") and library.call("backend_load", os.fsencode(path))):
        return "its driver did not start"
    return ""
