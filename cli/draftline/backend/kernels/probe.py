"""Runs single ggml nodes on NumPy arrays, through the same scheduler and backend as a model's."""

import ctypes
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from numpy.typing import NDArray

from draftline.backend.kernels.native import Kernels, Workspace
from draftline.backend.kernels.reference import PLAIN, Variant
from draftline.backend.library import call, new_context

_GRAPH_SIZE = 2048
_KINDS = {4: GGMLQuantizationType.F32, 2: GGMLQuantizationType.F16, 1: GGMLQuantizationType.Q8_0}

Input = tuple[GGMLQuantizationType, NDArray[Any]]


class Result(NamedTuple):
    values: NDArray[np.float32]
    taken: bool
    """Whether the kernels took the node, as opposed to leaving it to ggml."""


def product(
    kernels: Kernels,
    kind: GGMLQuantizationType,
    weights: NDArray[Any],
    x: NDArray[np.float32],
    threads: int,
    chosen: NDArray[np.int32] | None = None,
) -> Result:
    """`weights` is [row, stored bytes] and `x` is [token, column]. Gives [token, row].

    With experts, `chosen` is [token, choice], `weights` is [expert, row, stored bytes], and `x` is
    [token, choice or 1, column].
    """
    inputs = [(kind, weights), (GGMLQuantizationType.F32, x)]
    if chosen is None:
        return _run(kernels, inputs, partial(call, "mul_mat"), (len(x), len(weights)), threads)
    inputs.append((GGMLQuantizationType.I32, chosen))
    return _run(kernels, inputs, partial(call, "mul_mat_id"), (*chosen.shape, weights.shape[1]), threads)


def attention(
    kernels: Kernels,
    queries: NDArray[np.float32],
    cache: Sequence[NDArray[Any]],
    mask: NDArray[np.float16],
    threads: int,
    variant: Variant = PLAIN,
) -> Result:
    """Queries, keys and values are [token or cell, head, size], and `mask` is [token, cell].

    A cache of bytes is in Q8_0.
    """

    def make(context: int, *tensors: int) -> int:
        by_head = [call("permute", context, tensor, 0, 2, 1, 3) for tensor in tensors[:3]]
        numbers = map(ctypes.c_float, (queries.shape[-1] ** -0.5, variant.max_bias, variant.soft_cap))
        node = call("flash_attn_ext", context, *by_head, tensors[3], *numbers)
        if variant.sinks is not None:
            call("flash_attn_ext_add_sinks", node, tensors[4])
        return int(node)

    arrays: list[NDArray[Any]] = [queries, *cache, mask, *([] if variant.sinks is None else [variant.sinks])]
    inputs = [(_KINDS[array.itemsize], array) for array in arrays]
    return _run(kernels, inputs, make, (*queries.shape[:2], _columns(*inputs[2])), threads)


def small_ops(kernels: Kernels | None, x: NDArray[np.float32], threads: int) -> Result:
    """Runs a chain of the operations between products on `x`, which is [token, head, 64].

    Without `kernels`, ggml computes them.
    """

    def make(context: int, given: int, positions: int) -> int:
        node = call("rms_norm", context, given, ctypes.c_float(1e-5))
        for mode, gate in ((0, "swiglu_split"), (2, "geglu_split")):  # RoPE on neighbours, then on halves.
            node = call("rope", context, call("add", context, node, given), positions, 32, mode)
            node = call(gate, context, call("scale", context, node, ctypes.c_float(1.5)), given)
        return int(call("mul", context, node, given))

    positions = np.arange(len(x), dtype=np.int32) * 7
    inputs: list[Input] = [(GGMLQuantizationType.F32, x), (GGMLQuantizationType.I32, positions)]
    return _run(kernels, inputs, make, x.shape, threads)


def _run(
    kernels: Kernels | None,
    inputs: Sequence[Input],
    make: Callable[..., int],
    shape: Sequence[int],
    threads: int,
) -> Result:
    with ExitStack() as cleanup:
        context = new_context()
        cleanup.callback(call, "free", context)
        workspace = kernels and cleanup.enter_context(closing(Workspace(kernels, threads)))
        with workspace.adopting() if workspace else nullcontext():
            backend = call("backend_init_by_type", 0, None)
        cleanup.callback(call, "backend_free", backend)
        call("backend_cpu_set_n_threads", backend, threads)
        scheduler = call("backend_sched_new", (ctypes.c_void_p * 1)(backend), None, 1, _GRAPH_SIZE, 0, 0)
        cleanup.callback(call, "backend_sched_free", scheduler)

        tensors = [_new_tensor(context, kind, array) for kind, array in inputs]
        node, graph = make(context, *tensors), call("new_graph", context)
        call("build_forward_expand", graph, node)
        call("backend_sched_alloc_graph", scheduler, graph)
        for tensor, (_, array) in zip(tensors, inputs, strict=True):
            call("backend_tensor_set", tensor, array.tobytes(), 0, array.nbytes)
        call("backend_sched_graph_compute", scheduler, graph)
        values = np.empty(shape, np.float32)
        call("backend_tensor_get", node, values.ctypes.data, 0, values.nbytes)
        return Result(values, bool(workspace and workspace.nodes_taken))


def _columns(kind: GGMLQuantizationType, array: NDArray[Any]) -> int:
    block, block_bytes = GGML_QUANT_SIZES[kind]
    return int(array.shape[-1] * array.itemsize // block_bytes * block)


def _new_tensor(context: int, kind: GGMLQuantizationType, array: NDArray[Any]) -> int:
    shape = [_columns(kind, array), *array.shape[-2::-1]]
    tensor = call("new_tensor", context, kind, len(shape), (ctypes.c_int64 * len(shape))(*shape))
    call("set_input", tensor)
    return int(tensor)
