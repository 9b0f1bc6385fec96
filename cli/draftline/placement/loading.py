"""Decide how each model runs on this machine (context, device, threads, kernels), and load it."""

import os
from collections.abc import Iterable
from contextlib import ExitStack, closing
from functools import cached_property
from typing import NamedTuple

from draftline.backend import library
from draftline.backend.context import Context
from draftline.backend.free_cpus import FreeCpus
from draftline.backend.solo import Solo
from draftline.backend.thread_tuner import ThreadTuner
from draftline.backend.threads import default_threads
from draftline.backend.weights import Weights
from draftline.drafting.costs import STEEP
from draftline.errors import InputError
from draftline.kernels import choice
from draftline.kernels import loader as kernels
from draftline.kernels.build import FORMATS
from draftline.kernels.errors import UnavailableError
from draftline.kernels.native import Kernels
from draftline.models.header import Header
from draftline.placement import memory
from draftline.placement.pair import Pair, find_pair
from draftline.reporting import Reporter
from draftline.settings.schema import Settings

DEFAULT_CONTEXT = 4096

# Requests that share passes share one cache. It has this many cells for each, if that is more than one
# context, and if they take no more than this share of the memory that the weights leave.
_CELLS_EACH, _CACHE_SHARE = 256, 0.25

_SURVEY_WIDTH = 70  # Some recurrent layers change their method beyond 64 tokens.


class Placement(NamedTuple):
    header: Header
    is_main: bool
    context: int
    gpu_layers: int
    """-1 is all."""
    cells: int = 0
    """Of its cache, if there are more than one context needs."""

    @property
    def cache_bytes(self) -> int:
        return memory.cache_bytes(self.header, max(self.context, self.cells))


def _fit(placements: Iterable[Placement], room: int) -> bool:
    """Only then may their weights be copied, as the system cannot drop a copy and read it again."""
    on_cpu = (one.header.weight_bytes + one.cache_bytes for one in placements if not one.gpu_layers)
    return sum(on_cpu) + memory.RESERVE < room


class Loader:
    def __init__(self, settings: Settings, reporter: Reporter, crowd: int = 1) -> None:
        """`crowd` is how many requests to have room for, unless `--parallel` says."""
        self._crowd = settings.parallel or crowd
        self.threads = settings.threads or default_threads()
        self._free_cpus = FreeCpus()
        self._available = memory.available()
        """Before either model: a copy of the weights takes its memory only in the first pass."""
        self._settings = settings
        self._reporter = reporter
        library.echo_log(settings.verbose)

    def main(self, pair: Pair, abort: library.AbortFlag | None = None) -> Context:
        """The draft counts towards the memory, though it is not loaded yet."""
        for note in (*self.thread_notes(), *self.device_notes(), *self.memory_notes(pair)):
            self._reporter.note(note)
        return self._load(self.placements(pair)[0], _fit(self.placements(pair), self._available), abort)

    def draft(self, pair: Pair, abort: library.AbortFlag | None = None) -> Context:
        self.memory_notes(pair)  # It raises if there is no room.
        return self._load(self.placements(pair)[1], _fit(self.placements(pair), self._available), abort)

    def placements(self, pair: Pair) -> list[Placement]:
        settings = self._settings
        context = _context(pair.main, settings.ctx_size, DEFAULT_CONTEXT)
        found = [Placement(pair.main, True, context, _layers(settings.gpu_layers))]
        if pair.draft:
            context = min(_context(pair.draft, settings.ctx_size_draft, context), context)
            found.append(Placement(pair.draft, False, context, _layers(settings.gpu_layers_draft)))
        on_cpu = [one for one in found if not one.gpu_layers]
        left = self._available - memory.RESERVE - sum(one.header.weight_bytes for one in on_cpu)
        cell_bytes = sum(memory.cache_bytes(one.header, 1) for one in on_cpu)
        cells = min(self._crowd * _CELLS_EACH, int(_CACHE_SHARE * left) // max(cell_bytes, 1))
        return [
            # A GPU's memory is not known, and a recurrent model serves one request at a time.
            one
            if one.gpu_layers or one.header.is_recurrent
            else one._replace(cells=min(cells, self._crowd * one.context))
            for one in found
        ]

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
        elif not choice.covered_share(header):
            cause, fix = f"draftline's cover only {', '.join(FORMATS)}", "choose such a quant"
        elif isinstance(ours := self._kernels, UnavailableError):
            cause, fix = ours.cause, ours.fix
        elif required or choice.pays(header, ours, self.threads, self._reporter):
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
        sizes = choice.pass_bytes(placement.header)
        ours, stock = choice.foreseen_seconds(sizes, self._kernels, self.threads, self._reporter)
        curve = ours if self.choose_kernels(placement)[0] else stock
        # If it started from a very steep curve, `auto` would never try a draft, and so never learn better.
        return {width: min(seconds, curve[1] * (1 + STEEP * (width - 1))) for width, seconds in curve.items()}

    def node_left(self, placement: Placement, chosen: Kernels) -> str | None:
        """As `Context.node_left`, from the model's real graph. Its file must be on disk."""
        model = Solo.load(placement.header.path, context_size=256, threads=1, kernels=chosen, repack=False)
        with closing(model):
            model.context.survey()
            for width in (1, _SURVEY_WIDTH):
                model.truncate(0)
                model.extend([0] * width, 0, 1)
            return model.context.node_left

    def _load(self, placement: Placement, room_for_copies: bool, abort: library.AbortFlag | None) -> Context:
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
            # llama.cpp's own attention gives other bits on other threads, so there only a busy machine
            # moves it.
            tuner = ThreadTuner(self.threads, self._free_cpus.count, explores=chosen is not None)
        # Repacking changes the bits of llama.cpp's kernels, so there it must not depend on the moment.
        repack = room_for_copies if chosen else _fit([placement._replace(cells=0)], memory.total())
        with self._reporter.progress(f"Loading {header.path.name}"), ExitStack() as undo:
            weights = Weights(header.path, gpu_layers=placement.gpu_layers, kernels=chosen, repack=repack)
            undo.callback(weights.close)
            context = Context(
                weights,
                context_size=placement.context,
                cells=placement.cells,
                threads=self.threads,
                tuner=tuner,
                abort=abort,
            )
            undo.pop_all()
        return context

    @cached_property
    def _kernels(self) -> Kernels | UnavailableError:
        try:
            return kernels.load(self._reporter, self._settings.instruction_set)
        except UnavailableError as error:
            return error


def main_context(settings: Settings, reporter: Reporter) -> int:
    """The context that the main model would get, without loading it."""
    (source,) = find_pair(settings, reporter, with_draft=False)
    return _context(source.header(reporter), settings.ctx_size, DEFAULT_CONTEXT)


def _layers(asked: int | None) -> int:
    return (-1 if asked is None else asked) if library.has_gpu() else 0


def _context(header: Header, asked: int | None, default: int) -> int:
    trained = header.number("context_length") or default
    return min(default, trained) if asked is None else asked or trained
