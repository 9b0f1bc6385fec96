"""Loads a GGUF's weights into llama.cpp, on the CPU and on any devices."""

import ctypes
import os
import weakref
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any

import llama_cpp

from draftline.backend import amx, devices, library
from draftline.backend.devices import Offload
from draftline.backend.kernels.native import Kernels, PackedWeights, Streaming
from draftline.backend.vocabulary import Vocabulary
from draftline.errors import InputError, NoRoomError, RunError, brief
from draftline.storage import records

EXPERTS = r"\.ffn_(up|down|gate|gate_up)_(ch)?exps"
"""A pattern that matches the names of the tensors that --n-cpu-moe moves."""

_ALL_ON_CPU = Offload()


class Weights:
    """One loaded model.

    With `repack`, weights on the CPU are copied into the order that is fastest for the kernels in use, ours
    or llama.cpp's. `adapters` are LoRA files. `with_head` is for a trained head, or a model whose MTP head is
    to be used.
    """

    def __init__(
        self,
        path: Path,
        *,
        kernels: Kernels | None,
        repack: bool = True,
        offload: Offload = _ALL_ON_CPU,
        adapters: Sequence[Path] = (),
        with_head: bool = False,
        streaming: Streaming | None = None,
    ) -> None:
        library.start()
        self.path, self.offload, self._links = path, offload, offload.links
        self.uses_kernels, self.with_head = kernels is not None, with_head
        stock_repacks = repack and not kernels and not amx.is_broken()
        self.arithmetic = (
            library.VERSION,
            kernels and kernels.fingerprint,
            offload.identity,
            stock_repacks,
            [records.file_identity(adapter.resolve()) for adapter in adapters],
        )
        """Two loads of one file compute identical results if they agree in this."""
        self.packed: PackedWeights | None = None
        self.resources = ExitStack()
        """What `close` frees. Contexts add themselves later, so they are freed first."""
        self.close = weakref.finalize(self, _free, self.resources, offload)
        try:
            self._file = self._open()
            self._version = self._file_version()
            self.handle = self._load(stock_repacks)
            self.adapters = [self._load_adapter(adapter) for adapter in adapters]
            if kernels:
                # The packed copy is larger than the weights, for padding. Unused pages cost no memory.
                room = llama_cpp.llama_model_size(self.handle) * 9 // 8 + 2**24 if repack else 0
                self.packed = self.resources.enter_context(closing(PackedWeights(kernels, room, streaming)))
        except BaseException:
            self.close()
            raise
        self.vocab_size: int = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self.handle))
        self.window: int = llama_cpp.llama_model_n_swa(self.handle)
        """The size of the sliding attention window, or 0 if there is none."""
        architecture = self.metadata("general.architecture")
        original = self.metadata(f"{architecture}.rope.scaling.original_context_length")
        self.original_context = int(original) if original.isdecimal() else 0
        """The context before RoPE scaling, or 0. A larger cache may switch RoPE factors, as on Phi 3."""
        self.is_recurrent = bool(
            llama_cpp.llama_model_is_recurrent(self.handle) or llama_cpp.llama_model_is_hybrid(self.handle)
        )

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.handle, self.path)

    @cached_property
    def suppressed(self) -> list[int]:
        """The tokens that the file says must never be written."""
        count, vocab = ctypes.c_int32(), llama_cpp.llama_model_get_vocab(self.handle)
        tokens = llama_cpp.llama_vocab_get_suppress_tokens(vocab, ctypes.pointer(count))
        return [int(tokens[at]) for at in range(count.value)] if tokens else []

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Contexts that are made inside it are freed at its end."""
        outer = self.resources
        with ExitStack() as self.resources:
            try:
                yield
            finally:
                self.resources = outer

    def registry(self) -> AbstractContextManager[object]:
        """Guards a call in which llama.cpp looks up the backends for these weights."""
        return devices.without_accelerators() if self.uses_kernels else devices.registry_lock

    def check(self) -> None:
        """Raises if a worker has been lost, or the file has changed since it was loaded."""
        for link in self._links:
            link.check()
        # The file is mapped, so writing to it changes the weights. Deleting or replacing it does not.
        if self._file_version() != self._version:
            raise RunError(f"{self.path} has been changed since it was loaded: start again to load it anew.")

    def unloadable(self, reason: str) -> InputError:
        return InputError(
            f"llama.cpp cannot load {self.path} ({reason}): download it again, or choose another model."
        )

    def metadata(self, key: str) -> str:
        text = ctypes.create_string_buffer(256)
        llama_cpp.llama_model_meta_val_str(self.handle, key.encode(), text, len(text))
        return text.value.decode(errors="replace")

    def _open(self) -> int:
        try:
            file = os.open(self.path, os.O_RDONLY)
        except OSError as error:
            raise self.unloadable(brief(error)) from None
        self.resources.callback(os.close, file)
        return file

    def _file_version(self) -> tuple[int, int]:
        found = os.fstat(self._file)
        return found.st_size, found.st_mtime_ns

    def _load(self, repack: bool) -> llama_cpp.llama_model_p:
        params, layers = llama_cpp.llama_model_default_params(), self.offload.layers
        params.use_extra_bufts, params.load_mtp = repack, self.with_head
        # Each list ends with a null. With no list at all, llama.cpp would use every GPU.
        handles = (ctypes.c_void_p * (len(layers) + 1))(*(device.handle for device, _ in layers))
        split = (ctypes.c_float * llama_cpp.llama_max_devices())(*(count for _, count in layers))
        params.devices, params.tensor_split = ctypes.addressof(handles), split
        params.n_gpu_layers = self.offload.count
        first_layers = "|".join(map(str, range(self.offload.cpu_experts)))
        pattern = ctypes.create_string_buffer(rf"^blk\.({first_layers}){EXPERTS}".encode())
        overrides = (ctypes.c_void_p * 4)(ctypes.addressof(pattern), library.call("backend_cpu_buffer_type"))
        if self.offload.cpu_experts:
            params.tensor_buft_overrides = ctypes.addressof(overrides)
        with self.registry(), library.slow_call(self.unloadable("it failed a consistency check")) as stopped:
            params.progress_callback = llama_cpp.llama_progress_callback(
                lambda *_: not (stopped.is_set() or any(link.has_failed for link in self._links))
            )
            model: llama_cpp.llama_model_p | None
            model = llama_cpp.llama_model_load_from_file(os.fsencode(self.path), params)
            if model:
                self.resources.callback(llama_cpp.llama_model_free, model)
        self.check()
        if not model and library.is_lack_of_memory(reason := library.take_error()):
            raise NoRoomError(
                f"llama.cpp cannot fit {self.path.name} ({reason}): "
                "lower --gpu-layers or leave it out, or choose a smaller quant."
            )
        if not model:
            raise self.unloadable(reason)
        if (
            llama_cpp.llama_model_has_encoder(model) and not self.with_head
        ) or llama_cpp.llama_model_is_diffusion(model):
            raise InputError(f"{self.path} does not write text token by token: choose a decoder-only model.")
        return model

    def _load_adapter(self, path: Path) -> Any:
        """Loads a LoRA adapter, which llama.cpp frees along with the model."""

        def unusable(reason: str) -> InputError:
            return InputError(
                f"{path} does not suit {self.path.name} ({reason}): give --lora one made for it."
            )

        with library.slow_call(unusable("it failed a consistency check")):
            adapter = llama_cpp.llama_adapter_lora_init(self.handle, os.fsencode(path))
        self.check()
        if not adapter:
            raise unusable(library.take_error().removeprefix("failed to apply lora adapter: "))
        return adapter


def _free(resources: ExitStack, offload: Offload) -> None:
    # After a fork, llama.cpp would wait for a thread that is gone.
    if not any(link.is_inherited for link in offload.links):
        resources.close()
