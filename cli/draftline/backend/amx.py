"""Finds out whether llama.cpp's AMX code runs. Some versions of GCC compile it into a crash."""

import ctypes
import resource
import signal
import subprocess
import sys

from llama_cpp import GGML_TYPE_F32, GGML_TYPE_Q8_0

from draftline.backend import library
from draftline.backend.library import call, new_context
from draftline.reporting import Reporter
from draftline.storage import records

_TRIAL = [sys.executable, "-P", "-m", __name__]
_CRASHES = (-signal.SIGSEGV, -signal.SIGILL)


def is_broken() -> bool:
    """Tries it once for each build of llama.cpp, and says so then if it crashes."""
    if not _is_built():
        return False
    record = records.path_for(
        "amx", [*map(records.file_identity, sorted(library.folder().glob("*ggml-cpu*")))]
    )
    if isinstance(known := records.read(record), bool):
        return known
    status = subprocess.run(_TRIAL, stdin=subprocess.DEVNULL, capture_output=True).returncode
    if status == 0 or status in _CRASHES:
        records.write(record, status != 0)
    if status in _CRASHES:
        Reporter().note(
            "This build of llama.cpp crashes in its AMX code, so its own kernels will run without repacked "
            "weights, which is slower. To mend it, build it as docs/install.md says."
        )
    return status != 0


def _is_built() -> bool:
    return library.has("cpu_has_amx_int8") and bool(call("cpu_has_amx_int8", result=ctypes.c_int))


def _try_product() -> None:
    """Runs one small product on the AMX code, in a process that may crash."""
    cpu = call("backend_dev_by_type", 0)
    registry = call("backend_dev_backend_reg", cpu)
    address = call("backend_reg_get_proc_address", registry, b"ggml_backend_dev_get_extra_bufts")
    buffer_type = ctypes.CFUNCTYPE(ctypes.POINTER(ctypes.c_void_p), ctypes.c_void_p)(address)(cpu)[0]
    if not buffer_type:  # AMX's comes first, unless the system does not allow it.
        return
    backend, of_weights, of_rest = call("backend_dev_init", cpu, None), new_context(), new_context()
    weights = call("new_tensor_2d", of_weights, GGML_TYPE_Q8_0, 64, 64)
    tokens = call("new_tensor_2d", of_rest, GGML_TYPE_F32, 64, 16)
    graph = call("new_graph", of_rest)
    call("build_forward_expand", graph, call("mul_mat", of_rest, weights, tokens))
    call("backend_buffer_clear", call("backend_alloc_ctx_tensors_from_buft", of_weights, buffer_type), 0)
    call("backend_buffer_clear", call("backend_alloc_ctx_tensors", of_rest, backend), 0)
    call("backend_graph_compute", backend, graph)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _try_product()
