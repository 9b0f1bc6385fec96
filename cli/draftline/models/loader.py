"""Decide how each model runs on this machine (context, device, threads, kernels), and load it."""

import os
from collections.abc import Iterable
from contextlib import closing
from functools import cached_property
from typing import NamedTuple

from draftline.backend import library
from draftline.backend.free_cpus import FreeCpus
from draftline.backend.kernels import loader as kernels
from draftline.backend.kernels.build import FORMATS
from draftline.backend.kernels.errors import UnavailableError
from draftline.backend.kernels.library import Kernels
from draftline.backend.model import LlamaModel
from draftline.backend.thread_tuner import ThreadTuner
from draftline.backend.threads import default_threads
from draftline.errors import InputError
from draftline.models import kernel_choice, memory
from draftline.models.header import Header
from draftline.models.pair import Pair
from draftline.reporting import Reporter
from draftline.settings.schema import Settings
from draftline.speculation.planning.costs import STEEP

DEFAULT_CONTEXT = 4096


class Placement(NamedTuple):
    header: Header
    is_main: bool
    context: int
    gpu_layers: int
    """-1 is all."""

    @property
    def cache_bytes(self) -> int:
        return memory.cache_bytes(self.header, self.context)


def _fit(placements: Iterable[Placement], room: int) -> bool:
    """Only then may their weights be copied, as the system cannot drop a copy and read it again."""
    on_cpu = (one.header.weight_bytes + one.cache_bytes for one in placements if not one.gpu_layers)
    return sum(on_cpu) + memory.RESERVE < room


class Loader:
    def __init__(self, settings: Settings, reporter: Reporter) -> None:
        self.threads = settings.threads or default_threads()
        self._free_cpus = FreeCpus()
        self._available = memory.available()
        """Before either model: a copy of the weights takes its memory only in the first pass."""
        self._settings = settings
        self._reporter = reporter
        library.echo_log(settings.verbose)

    def main(self, pair: Pair) -> LlamaModel:
        """The draft counts towards the memory, though it is not loaded yet."""
        for note in (*self.thread_notes(), *self.device_notes(), *self.memory_notes(pair)):
            self._reporter.note(note)
        return self._load(self.placements(pair)[0], _fit(self.placements(pair), self._available))

    def draft(self, pair: Pair) -> LlamaModel:
        self.memory_notes(pair)  # It raises if there is no room.
        return self._load(self.placements(pair)[1], _fit(self.placements(pair), self._available))

    def placements(self, pair: Pair) -> list[Placement]:
        settings = self._settings
        context = _context(pair.main, settings.ctx_size, DEFAULT_CONTEXT)
        found = [Placement(pair.main, True, context, _layers(settings.gpu_layers))]
        if pair.draft:
            context = min(_context(pair.draft, settings.ctx_size_draft, context), context)
            found.append(Placement(pair.draft, False, context, _layers(settings.gpu_layers_draft)))
        return found

    def thread_notes(self) -> list[str]:
        if self.threads <= (cpus := os.cpu_count() or self.threads):
            return []
        return [f"--threads {self.threads} is more than the {cpus} CPUs here, which is much slower."]

    def device_notes(self) -> list[str]:
        if library.has_gpu() or not (self._settings.gpu_layers or self._settings.gpu_layers_draft):
            return []
        return [
            "This build of llama.cpp has no GPU to use, so everything runs on the CPU. For NVIDIA, "
            'reinstall llama-cpp-python with CMAKE_ARGS="-DGGML_CUDA=on" (see docs/install.md).'
        ]

    def memory_notes(self, pair: Pair) -> list[str]:
        main, *_ = placements = self.placements(pair)
        on_cpu = [one for one in placements if not one.gpu_layers]
        weights, caches = (
            sum(one.header.weight_bytes for one in on_cpu),
            sum(one.cache_bytes for one in on_cpu),
        )
        notes = [memory.judge(weights, caches, main.context)]
        if main.context > (trained := pair.main.number("context_length") or main.context):
            notes.append(
                f"--ctx-size {main.context} is more than the {trained} tokens that {pair.main.path.name} was "
                "trained for, so its text gets worse beyond that."
            )
        return [note for note in notes if note]

    def choose_kernels(self, placement: Placement) -> tuple[Kernels | None, str]:
        """Ours, or else why not."""
        header, forced = placement.header, self._settings.instruction_set != "auto"
        required = placement.is_main and (self._settings.kernels == "on" or forced)
        if self._settings.kernels == "off":
            return None, "--kernels is off"
        if placement.gpu_layers:
            cause, fix = f"{header.path.name} has layers on the GPU", "use --gpu-layers 0"
        elif not kernel_choice.covered_share(header):
            cause, fix = f"draftline's cover only {', '.join(FORMATS)}", "choose such a quant"
        elif isinstance(ours := self._kernels, UnavailableError):
            cause, fix = ours.cause, ours.fix
        elif required or kernel_choice.pays(header, ours, self.threads, self._reporter):
            return ours, ""
        else:
            cause, fix = (
                "draftline's would not make it faster here",
                "use --kernels on to have them all the same",
            )
        if required:
            asked = f"--instruction-set {self._settings.instruction_set}" if forced else "--kernels on"
            raise InputError(f"{asked} cannot be met, as {cause}: {fix}.")
        return None, f"{cause}: {fix}" if not placement.gpu_layers else cause

    def foreseen_seconds(self, placement: Placement) -> dict[int, float]:
        """Of a pass, by width, from this machine's timings. Empty where those do not apply."""
        on_cpu = not placement.gpu_layers and self._settings.kernels != "off"
        if not (on_cpu and _fit([placement], memory.total())) or isinstance(self._kernels, UnavailableError):
            return {}
        sizes = kernel_choice.pass_bytes(placement.header)
        ours, stock = kernel_choice.foreseen_seconds(sizes, self._kernels, self.threads, self._reporter)
        curve = ours if self.choose_kernels(placement)[0] else stock
        # If it started from a very steep curve, `auto` would never try a draft, and so never learn better.
        return {width: min(seconds, curve[1] * (1 + STEEP * (width - 1))) for width, seconds in curve.items()}

    def node_left(self, placement: Placement, chosen: Kernels) -> str | None:
        """As `LlamaModel.node_left`, from the model's real graph. Its file must be on disk."""
        model = LlamaModel(
            placement.header.path, context_size=256, threads=1, gpu_layers=0, kernels=chosen, repack=False
        )
        with closing(model):
            model.survey()
            return model.node_left

    def _load(self, placement: Placement, room_for_copies: bool) -> LlamaModel:
        header, settings = placement.header, self._settings
        chosen, cause = self.choose_kernels(placement)
        asked_for = placement.gpu_layers or settings.kernels == "off"
        if placement.is_main and not (chosen or asked_for):
            self._reporter.note(
                f"{header.path.name} runs on llama.cpp's own CPU kernels, which are slower at checking "
                f"drafts, as {cause}."
            )
        tuner = None
        if not (settings.threads or placement.gpu_layers):
            # llama.cpp's own attention gives other bits on other threads, so there only a busy machine moves
            # it.
            tuner = ThreadTuner(self.threads, self._free_cpus.count, explores=chosen is not None)
        with self._reporter.progress(f"Loading {header.path.name}"):
            return LlamaModel(
                header.path,
                context_size=placement.context,
                threads=self.threads,
                gpu_layers=placement.gpu_layers,
                kernels=chosen,
                tuner=tuner,
                # Repacking changes the bits of llama.cpp's kernels, so there it must not depend on the
                # moment.
                repack=room_for_copies if chosen else _fit([placement], memory.total()),
            )

    @cached_property
    def _kernels(self) -> Kernels | UnavailableError:
        try:
            return kernels.load(self._reporter, self._settings.instruction_set)
        except UnavailableError as error:
            return error


def _layers(asked: int | None) -> int:
    return (-1 if asked is None else asked) if library.has_gpu() else 0


def _context(header: Header, asked: int | None, default: int) -> int:
    trained = header.number("context_length") or default
    return min(default, trained) if asked is None else asked or trained
