"""A GGUF loaded into llama.cpp. It holds no text: that is in its contexts."""

import ctypes
import os
import weakref
from contextlib import ExitStack, closing
from functools import cached_property
from pathlib import Path

import llama_cpp

from draftline.backend import library
from draftline.backend.hook import Kernels, PackedWeights
from draftline.backend.vocabulary import Vocabulary
from draftline.errors import InputError, RunError, brief


class Weights:
    """`gpu_layers` of -1 means all.

    With `repack`, they are copied into the order that is fastest for the kernels, ours or llama.cpp's.
    """

    def __init__(self, path: Path, *, gpu_layers: int, kernels: Kernels | None, repack: bool = True) -> None:
        library.start()
        self.path = path
        self.uses_kernels, self.uses_gpu = kernels is not None, gpu_layers != 0
        self.arithmetic = library.VERSION, kernels and kernels.fingerprint, gpu_layers, repack and not kernels
        """Weights from one file give the same bits if they agree in this."""
        self.packed: PackedWeights | None = None
        self.resources = ExitStack()
        """What `close` frees. Contexts add themselves, so they go first."""
        self.close = weakref.finalize(self, self.resources.close)
        try:
            self._file = self._open()
            self._version = self._file_version()
            self.handle = self._load(gpu_layers, repack and not kernels)
            if kernels:
                # More than the weights, for padding. Only what is used is taken.
                room = repack * (llama_cpp.llama_model_size(self.handle) * 9 // 8 + 2**24)
                self.packed = self.resources.enter_context(closing(kernels.packed_weights(room)))
        except BaseException:
            self.close()
            raise
        self.vocab_size: int = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self.handle))
        self.window: int = llama_cpp.llama_model_n_swa(self.handle)
        """Of sliding attention, or 0."""
        original = self._metadata(
            f"{self._metadata('general.architecture')}.rope.scaling.original_context_length"
        )
        self.original_context = int(original) if original.isdecimal() else 0
        """If it is not 0, a larger cache may make llama.cpp change to other RoPE factors, as on Phi 3 and 4.
        """
        self.is_recurrent = bool(
            llama_cpp.llama_model_is_recurrent(self.handle) or llama_cpp.llama_model_is_hybrid(self.handle)
        )

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary(self.handle, self.path)

    def check_file(self) -> None:
        """The file is mapped, so writing to it changes the weights. Deleting or replacing it does not."""
        if self._file_version() != self._version:
            raise RunError(f"{self.path} has been changed since it was loaded: start again to load it anew.")

    def unloadable(self, reason: str) -> InputError:
        return InputError(
            f"llama.cpp cannot load {self.path} ({reason}): download it again, or choose another model."
        )

    def _metadata(self, key: str) -> str:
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

    def _load(self, gpu_layers: int, repack: bool) -> llama_cpp.llama_model_p:
        params = llama_cpp.llama_model_default_params()
        params.n_gpu_layers = gpu_layers
        params.use_extra_bufts = repack
        no_devices = (ctypes.c_void_p * 1)()
        if not gpu_layers:  # Or a GPU build would still send it the wide passes.
            params.devices = ctypes.cast(no_devices, ctypes.c_void_p)
        with library.slow_call(self.unloadable("it failed a consistency check")) as interrupted:
            go_on = llama_cpp.llama_progress_callback(lambda *_: not interrupted.is_set())
            params.progress_callback = go_on
            model: llama_cpp.llama_model_p | None
            model = llama_cpp.llama_model_load_from_file(os.fsencode(self.path), params)
            if model:
                self.resources.callback(llama_cpp.llama_model_free, model)
        if not model and "alloc" in (reason := library.take_error()):
            raise RunError(
                f"llama.cpp cannot fit {self.path.name} ({reason}): "
                "lower --gpu-layers, or choose a smaller quant."
            )
        if not model:
            raise self.unloadable(reason)
        if llama_cpp.llama_model_has_encoder(model) or llama_cpp.llama_model_is_diffusion(model):
            raise InputError(f"{self.path} does not write text token by token: choose a decoder-only model.")
        return model
