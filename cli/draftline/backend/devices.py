"""Finds the devices that can hold a model's layers: GPUs in ggml's registry, and those of workers."""

import ctypes
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from ctypes import c_char_p, c_int, c_size_t
from dataclasses import dataclass, field
from functools import cached_property

from draftline.backend import gpu_backends, library
from draftline.backend.library import call
from draftline.backend.rpc.link import Link
from draftline.errors import InputError, WorkerError

_CPU, _GPU, _INTEGRATED_GPU, _ACCELERATOR = range(4)

registry_lock = threading.RLock()
"""Held while llama.cpp reads the registry or the environment, both of which we change for it."""


class _Properties(ctypes.Structure):
    _fields_ = (
        ("name", c_char_p),
        ("description", c_char_p),
        ("free", c_size_t),
        ("total", c_size_t),
        ("type", c_int),
        ("id", c_char_p),
        ("capabilities", ctypes.c_bool * 64),
    )


@dataclass(frozen=True)
class Device:
    """A device that can hold layers. `free` and `total` are its memory in bytes at the time it was found."""

    label: str
    free: int
    total: int
    is_integrated: bool = False
    """Whether it shares its memory with the CPU, as on a Mac."""
    handle: int = 0
    remote: "Remote | None" = field(default=None, repr=False)


@dataclass(frozen=True)
class Offload:
    """The part of a model that is not on the CPU. As in llama.cpp, that is its last layers."""

    layers: tuple[tuple[Device, int], ...] = ()
    """Each device and its number of layers, in model order. The output matrix counts as the last layer."""
    cpu_experts: int = 0
    """The number of leading layers whose experts stay on the CPU."""

    def __bool__(self) -> bool:
        return bool(self.layers)

    @property
    def count(self) -> int:
        return sum(count for _, count in self.layers)

    @cached_property
    def has_local_gpu(self) -> bool:
        return any(not device.remote for device, _ in self.layers)

    @property
    def links(self) -> list[Link]:
        return [device.remote.link for device, _ in self.layers if device.remote]

    @property
    def identity(self) -> tuple[object, ...]:
        """A key for this offload that is the same in every process."""
        return (*((device.label, count) for device, count in self.layers), self.cpu_experts)


class Remote:
    """The connection to one worker, which lasts as long as any of its devices."""

    def __init__(self, link: Link) -> None:
        self.link = link
        # llama.cpp keeps a connection only while something uses it.
        backend = call("backend_rpc_init", link.endpoint.encode(), 0)
        weakref.finalize(self, _disconnect, link, backend)
        link.check()
        if not backend:
            raise WorkerError(
                f"The worker {link.address} runs another version of llama.cpp ({library.take_error()}): "
                "install the same draftline on both machines."
            )


def lent_by(host: str, port: int, timeout: float) -> list[Device]:
    require_rpc()
    remote = Remote(link := Link(host, port, timeout))
    registry = call("backend_rpc_add_server", link.endpoint.encode())
    count = call("backend_reg_dev_count", registry, result=c_size_t) if registry else 0
    found = []
    for at in range(count):
        about = _properties(handle := call("backend_reg_dev_get", registry, at))
        label = f"the worker {link.address}" + (f" (device {at})" if count > 1 else "")
        found.append(Device(label, about.free, about.total, False, handle, remote))
    link.check()
    return found


def local_gpus() -> list[Device]:
    """Returns the discrete GPUs, or else the integrated ones. A GPU that two backends see counts once."""
    with registry_lock:
        gpu_backends.load()
        handles = _of_type(_GPU)
        if not handles and (integrated := _of_type(_INTEGRATED_GPU)):
            handles = [one for one in integrated if _backend_of(one) == _backend_of(integrated[0])]
    found: dict[object, Device] = {}
    for handle in handles:
        about = _properties(handle)
        found.setdefault(about.id or handle, _local(handle, about))
    return list(found.values())


def cpu() -> Device:
    handle, *_ = _of_type(_CPU)
    return _local(handle, _properties(handle))


def require_rpc() -> None:
    if not library.has("backend_rpc_add_server"):
        raise InputError(
            "This build of llama.cpp has no RPC backend, which workers need: in a clone run "
            '`scripts/setup rebuild`, or else reinstall llama-cpp-python with CMAKE_ARGS="-DGGML_RPC=on".'
        )


@contextmanager
def without_accelerators() -> Iterator[None]:
    """Hides ggml's accelerators while a model or context for our kernels is created.

    llama.cpp adds BLAS, the default on a Mac, to every context. BLAS would claim the matrix products of a
    wide pass, and a token's bits would then depend on the width.
    """
    with registry_lock, ExitStack() as undo:
        for backend in dict.fromkeys(map(_backend_of, _of_type(_ACCELERATOR))):
            library.library_at(backend)  # If ggml opened it, unloading the backend would close it.
            call("backend_unload", backend)
            undo.callback(call, "backend_register", backend)
        yield


def _disconnect(link: Link, backend: int | None) -> None:
    link.cut()
    if backend and not link.is_inherited:
        call("backend_free", backend)


def _local(handle: int, about: _Properties) -> Device:
    name, description = (text.decode(errors="replace").strip() for text in (about.name, about.description))
    is_metal = call("backend_reg_name", _backend_of(handle), result=c_char_p) in (b"MTL", b"Metal")
    is_integrated = about.type == _INTEGRATED_GPU or is_metal
    return Device(f"{name} ({description})", about.free, about.total, is_integrated, handle)


def _of_type(kind: int) -> list[int]:
    handles = (call("backend_dev_get", at) for at in range(call("backend_dev_count", result=c_size_t)))
    return [handle for handle in handles if call("backend_dev_type", handle, result=c_int) == kind]


def _backend_of(device: int) -> int:
    return int(call("backend_dev_backend_reg", device))


def _properties(device: int) -> _Properties:
    call("backend_dev_get_props", device, ctypes.byref(found := _Properties()))
    return found
