"""Runs one small product on llama.cpp's AMX code, as a process of its own. Its argument is libllama."""

import ctypes
import resource
import sys
from ctypes import POINTER, c_bool, c_int64, c_size_t, c_void_p

_F32, _Q8_0 = 0, 8


class _Pointer(c_void_p):
    """ctypes turns a plain c_void_p result into an int, and then passes an int as 32 bits."""


class _Parameters(ctypes.Structure):
    _fields_ = (("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool))


def _try_product(library: ctypes.CDLL) -> None:
    def call(name: str, *arguments: object) -> _Pointer:
        function = library[f"ggml_{name}"]
        function.restype = _Pointer
        result: _Pointer = function(*arguments)
        return result

    cpu = call("backend_dev_by_type", 0)
    backend = call("backend_dev_init", cpu, None)
    registry = call("backend_dev_backend_reg", cpu)
    address = call("backend_reg_get_proc_address", registry, b"ggml_backend_dev_get_extra_bufts")
    buffer_types = ctypes.CFUNCTYPE(POINTER(_Pointer), c_void_p)(address.value or 0)(cpu)
    if not buffer_types[0]:  # AMX's comes first, unless the system does not allow it.
        return

    of_weights, of_rest = (call("init", _Parameters(2**20, None, True)) for _ in range(2))
    weights = call("new_tensor_2d", of_weights, _Q8_0, c_int64(64), c_int64(64))
    tokens = call("new_tensor_2d", of_rest, _F32, c_int64(64), c_int64(16))
    graph = call("new_graph", of_rest)
    call("build_forward_expand", graph, call("mul_mat", of_rest, weights, tokens))
    call("backend_buffer_clear", call("backend_alloc_ctx_tensors_from_buft", of_weights, buffer_types[0]), 0)
    call("backend_buffer_clear", call("backend_alloc_ctx_tensors", of_rest, backend), 0)
    call("backend_graph_compute", backend, graph)


if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _try_product(ctypes.CDLL(sys.argv[1]))
