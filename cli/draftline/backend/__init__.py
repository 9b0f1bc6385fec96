"""Wraps llama.cpp. This is the only package that imports `llama_cpp`."""

from importlib import import_module

from draftline.errors import RunError, brief

try:
    import_module("llama_cpp")
except (ImportError, OSError, RuntimeError, AttributeError) as _error:
    # The bindings put the path of their library before the reason, which names the one that is missing.
    _reason = brief(Exception(str(_error).rpartition("': ")[2]))
    _fix = (
        "install the CUDA runtime and the NVIDIA driver that this build of llama-cpp-python needs, "
        "or install its build for the CPU"
        if any(name in _reason for name in ("libcuda", "libcublas", "libnccl"))
        else "install llama-cpp-python again, for this machine"
    )
    raise RunError(f"llama.cpp cannot be loaded ({_reason}): {_fix} (see docs/install.md).") from _error
