"""Decide how each model runs on this machine (context, device, threads, kernels), and load it."""

import os
from functools import cached_property

from draftline.backend import library
from draftline.backend.kernels import loader as kernels
from draftline.backend.model import LlamaModel
from draftline.backend.threads import default_threads
from draftline.errors import InputError
from draftline.models.header import Header
from draftline.reporting import Reporter
from draftline.settings.schema import Settings

DEFAULT_CONTEXT = 4096

# With the kernels on, weights are not repacked, which slows whatever is left to llama.cpp.
_MIN_COVERED_SHARE = 0.75


class Loader:
    def __init__(self, settings: Settings, reporter: Reporter) -> None:
        self._settings = settings
        self._reporter = reporter
        library.echo_log(settings.verbose)
        if (settings.gpu_layers or settings.gpu_layers_draft) and not library.has_gpu():
            reporter.note(
                "This build of llama.cpp has no GPU to use, so everything runs on the CPU. For NVIDIA, "
                'reinstall llama-cpp-python with CMAKE_ARGS="-DGGML_CUDA=on" (see docs/models.md).'
            )

    def main(self, header: Header) -> LlamaModel:
        settings = self._settings
        context = self._context(header, settings.ctx_size, DEFAULT_CONTEXT, "--ctx-size")
        return self._load(header, context, settings.gpu_layers, is_main=True)

    def draft(self, header: Header, main: LlamaModel) -> LlamaModel:
        settings = self._settings
        context = self._context(header, settings.ctx_size_draft, main.context_size, "--ctx-size-draft")
        model = self._load(header, min(context, main.context_size), settings.gpu_layers_draft, is_main=False)
        for member in (main, model):
            if not member.can_roll_back:
                model.close()
                raise InputError(
                    f"{member.path.name} is a recurrent or hybrid model, which draftline cannot yet take "
                    "back to before a rejected draft: use --strategy off."
                )
        return model

    def _context(self, header: Header, asked: int | None, default: int, flag: str) -> int:
        trained = header.number("context_length")
        if asked is None:
            return min(default, trained or default)
        if trained and asked > trained:
            self._reporter.note(
                f"{flag} {asked} is more than the {trained} tokens that {header.path.name} was trained for, "
                "so its text gets worse beyond that."
            )
        return asked or trained or default

    def _load(self, header: Header, context: int, gpu_layers: int | None, *, is_main: bool) -> LlamaModel:
        layers = (-1 if gpu_layers is None else gpu_layers) if library.has_gpu() else 0
        if not layers:
            _check_cache_fits(header, context)
        chosen = self._choose_kernels(header, on_gpu=layers != 0, is_main=is_main)
        threads = self._settings.threads or default_threads()
        with self._reporter.progress(f"Loading {header.path.name}"):
            return LlamaModel(
                header.path, context_size=context, threads=threads, gpu_layers=layers, kernels=chosen
            )

    def _choose_kernels(self, header: Header, *, on_gpu: bool, is_main: bool) -> kernels.Kernels | None:
        mode = self._settings.kernels
        if mode == "off":
            return None
        sizes = header.matrix_bytes
        covered = sum(sizes[name] for name in kernels.FORMATS) >= _MIN_COVERED_SHARE * sizes.total()
        if covered and not on_gpu:
            return self._kernels
        formats = " or ".join(kernels.FORMATS)
        if is_main and mode == "on":
            cause = "has layers on the GPU" if on_gpu else f"is not a {formats} model"
            fix = "--gpu-layers 0" if on_gpu else f"its {formats} file"
            raise InputError(
                f"--kernels on cannot be met, as {header.path.name} {cause}: use {fix}, or auto."
            )
        if is_main and not on_gpu and self._settings.draft and self._settings.strategy != "off":
            self._reporter.note(
                f"draftline's CPU kernels cover {formats} and {header.path.name} is not that, so drafting "
                f"may be slower than --strategy off. Its {formats} file would gain from drafting."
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
