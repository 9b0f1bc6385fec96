"""Run single ggml nodes on NumPy arrays, through the same scheduler and hook as a model's."""

import ctypes
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from ctypes import c_float, c_size_t, c_void_p
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from numpy.typing import NDArray

from draftline.backend import library
from draftline.backend.kernels.native import Kernels, Workspace
from draftline.backend.kernels.reference import PLAIN, Variant

_GRAPH_SIZE = 2048

Input = tuple[GGMLQuantizationType, NDArray[Any]]


class Result(NamedTuple):
    values: NDArray[np.float32]
    taken: bool
    """Whether the hook took the node, as opposed to leaving it to ggml."""


class _InitParams(ctypes.Structure):
    _fields_ = (("mem_size", c_size_t), ("mem_buffer", c_void_p), ("no_alloc", ctypes.c_bool))


def product(
    kernels: Kernels, kind: GGMLQuantizationType, weights: NDArray[Any], x: NDArray[np.float32], threads: int
) -> Result:
    """`weights` is [row, stored bytes] and `x` is [token, column]. Gives [token, row]."""
    inputs = [(kind, weights), (GGMLQuantizationType.F32, x)]
    shape = (len(x), len(weights))
    return _run(kernels, inputs, partial(_call, "mul_mat"), shape, threads)


def experts(
    kernels: Kernels,
    kind: GGMLQuantizationType,
    weights: NDArray[Any],
    x: NDArray[np.float32],
    chosen: NDArray[np.int32],
    threads: int,
) -> Result:
    """`weights` is [expert, row, bytes], `x` [token, choice or 1, column], and `chosen` [token, choice]."""
    inputs = [(kind, weights), (GGMLQuantizationType.F32, x), (GGMLQuantizationType.I32, chosen)]
    shape = (*chosen.shape, weights.shape[1])
    return _run(kernels, inputs, partial(_call, "mul_mat_id"), shape, threads)


def attention(
    kernels: Kernels,
    queries: NDArray[np.float32],
    cache: Sequence[NDArray[np.float16]],
    mask: NDArray[np.float16],
    threads: int,
    variant: Variant = PLAIN,
) -> Result:
    """Queries, keys and values are [token or cell, head, size], and `mask` is [token, cell]."""

    def make(context: c_void_p, *tensors: c_void_p) -> c_void_p:
        by_head = [_call("permute", context, tensor, 0, 2, 1, 3) for tensor in tensors[:3]]
        numbers = map(c_float, (queries.shape[-1] ** -0.5, variant.max_bias, variant.soft_cap))
        node = _call("flash_attn_ext", context, *by_head, tensors[3], *numbers)
        if variant.sinks is not None:
            _call("flash_attn_ext_add_sinks", node, tensors[4])
        return node

    arrays: list[NDArray[Any]] = [queries, *cache, mask, *([] if variant.sinks is None else [variant.sinks])]
    inputs = [(GGMLQuantizationType[f"F{8 * array.itemsize}"], array) for array in arrays]
    return _run(kernels, inputs, make, (*queries.shape[:2], cache[1].shape[-1]), threads)


def _run(
    kernels: Kernels,
    inputs: Sequence[Input],
    make: Callable[..., c_void_p],
    shape: Sequence[int],
    threads: int,
) -> Result:
    with ExitStack() as cleanup:
        context = _call("init", _InitParams(2**20, None, True))
        cleanup.callback(_call, "free", context)
        backend = _call("backend_cpu_init")
        cleanup.callback(_call, "backend_free", backend)
        _call("backend_cpu_set_n_threads", backend, threads)
        scheduler = _call("backend_sched_new", ctypes.byref(backend), None, 1, c_size_t(_GRAPH_SIZE), 0, 0)
        cleanup.callback(_call, "backend_sched_free", scheduler)
        workspace = cleanup.enter_context(closing(Workspace(kernels, threads)))
        _call("backend_sched_set_eval_callback", scheduler, kernels.hook, c_void_p(workspace.pointer))

        tensors = [_new_tensor(context, kind, array) for kind, array in inputs]
        node, graph = make(context, *tensors), _call("new_graph", context)
        _call("build_forward_expand", graph, node)
        _call("backend_sched_alloc_graph", scheduler, graph)
        for tensor, (_, array) in zip(tensors, inputs, strict=True):
            _call("backend_tensor_set", tensor, array.tobytes(), c_size_t(0), c_size_t(array.nbytes))
        _call("backend_sched_graph_compute", scheduler, graph)
        values = np.empty(shape, np.float32)
        _call("backend_tensor_get", node, c_void_p(values.ctypes.data), c_size_t(0), c_size_t(values.nbytes))
        return Result(values, workspace.nodes_taken > 0)


def _new_tensor(context: c_void_p, kind: GGMLQuantizationType, array: NDArray[Any]) -> c_void_p:
    block, block_bytes = GGML_QUANT_SIZES[kind]
    shape = [array.shape[-1] * array.itemsize // block_bytes * block, *array.shape[-2::-1]]
    tensor = _call("new_tensor", context, int(kind), len(shape), (ctypes.c_int64 * len(shape))(*shape))
    _call("set_input", tensor)
    return tensor


def _call(name: str, *arguments: object) -> c_void_p:
    """Every ggml function used here returns a pointer, or something that is not needed."""
    function = library.ggml()[f"ggml_{name}"]
    function.restype = c_void_p
    return c_void_p(function(*arguments))
