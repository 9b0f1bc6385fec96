"""Decide how each model runs on this machine (context, device, threads, kernels), and load it."""

import os
from functools import cached_property

from draftline.backend import library
from draftline.backend.kernels import loader as kernels
from draftline.backend.model import LlamaModel
from draftline.backend.threads import default_threads
from draftline.errors import InputError
from draftline.models import kernel_choice
from draftline.models.header import Header
from draftline.reporting import Reporter
from draftline.settings.schema import Settings

DEFAULT_CONTEXT = 4096


class Loader:
    def __init__(self, settings: Settings, reporter: Reporter) -> None:
        self._settings = settings
        self._reporter = reporter
        self._threads = settings.threads or default_threads()
        library.echo_log(settings.verbose)
        if self._threads > (cpus := os.cpu_count() or self._threads):
            reporter.note(
                f"--threads {self._threads} is more than the {cpus} CPUs here, which is much slower."
            )
        if (settings.gpu_layers or settings.gpu_layers_draft) and not library.has_gpu():
            reporter.note(
                "This build of llama.cpp has no GPU to use, so everything runs on the CPU. For NVIDIA, "
                'reinstall llama-cpp-python with CMAKE_ARGS="-DGGML_CUDA=on" (see docs/models.md).'
            )

    def main(self, header: Header) -> LlamaModel:
        settings = self._settings
        context = _context(header, settings.ctx_size, DEFAULT_CONTEXT)
        if context > (trained := header.number("context_length") or context):
            self._reporter.note(
                f"--ctx-size {context} is more than the {trained} tokens that {header.path.name} was trained "
                "for, so its text gets worse beyond that."
            )
        return self._load(header, context, settings.gpu_layers, is_main=True)

    def draft(self, header: Header, main: LlamaModel) -> LlamaModel:
        settings = self._settings
        context = _context(header, settings.ctx_size_draft, main.context_size)
        model = self._load(header, min(context, main.context_size), settings.gpu_layers_draft, is_main=False)
        for member in (main, model):
            if not member.can_roll_back:
                model.close()
                raise InputError(
                    f"{member.path.name} is a recurrent or hybrid model, which draftline cannot yet take "
                    "back to before a rejected draft: use --strategy off."
                )
        return model

    def _load(self, header: Header, context: int, gpu_layers: int | None, *, is_main: bool) -> LlamaModel:
        layers = (-1 if gpu_layers is None else gpu_layers) if library.has_gpu() else 0
        if not layers:
            _check_cache_fits(header, context)
        chosen = self._choose_kernels(header, on_gpu=layers != 0, is_main=is_main)
        with self._reporter.progress(f"Loading {header.path.name}"):
            return LlamaModel(
                header.path, context_size=context, threads=self._threads, gpu_layers=layers, kernels=chosen
            )

    def _choose_kernels(self, header: Header, *, on_gpu: bool, is_main: bool) -> kernels.Kernels | None:
        settings, name = self._settings, header.path.name
        required = is_main and settings.kernels == "on"
        if required and on_gpu:
            raise InputError(
                f"--kernels on cannot be met, as {name} has layers on the GPU: use --gpu-layers 0."
            )
        if settings.kernels == "off" or on_gpu:
            return None
        if kernel_choice.covered_share(header) > 0:
            if required or not self._kernels:
                return self._kernels
            if kernel_choice.pays(header, self._kernels, self._threads, self._reporter):
                return self._kernels
            cause = "would not make it faster here"
        else:
            cause = f"cover only {', '.join(kernels.FORMATS)}"
        if required:
            raise InputError(f"--kernels on cannot be met for {name}, as they {cause}: choose such a quant.")
        if is_main and settings.draft and settings.strategy != "off":
            self._reporter.note(
                f"{name} runs on llama.cpp's own CPU kernels, as draftline's {cause}. "
                "Drafting may be slower than --strategy off."
            )
        return None

    @cached_property
    def _kernels(self) -> kernels.Kernels | None:
        """Tried once, so that a failure is also reported once."""
        try:
            return kernels.load(self._reporter)
        except kernels.UnavailableError as error:
            if self._settings.kernels == "on":
                raise InputError(f"--kernels on cannot be met, as {error.cause}: {error.fix}.") from error
            self._reporter.note(
                f"Running slower, on llama.cpp's own CPU kernels, as {error.cause}: {error.fix}."
            )
            return None


def _context(header: Header, asked: int | None, default: int) -> int:
    trained = header.number("context_length") or default
    return min(default, trained) if asked is None else asked or trained


def _check_cache_fits(header: Header, context: int) -> None:
    """llama.cpp writes to all of the cache at once, so the system would kill a process with one too large."""
    heads = header.number("attention.head_count")
    if not heads or not hasattr(os, "sysconf") or header.number("ssm.state_size"):
        return
    head_size = header.number("attention.key_length") or header.number("embedding_length") // heads
    row = (header.number("attention.head_count_kv") or heads) * head_size
    needed = context * header.number("block_count") * row * 4  # A key and a value, two bytes each.
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > memory:
        raise InputError(
            f"A context of {context:,} tokens needs {needed / 1e9:,.1f} GB for {header.path.name}, and this "
            f"machine has {memory / 1e9:,.1f} GB: lower --ctx-size."
        )
