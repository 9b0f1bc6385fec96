"""Load each model where it has been placed, with its kernels and its threads."""

import os
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from typing import Any

from draftline.backend import library
from draftline.backend.context import Context
from draftline.backend.free_cpus import FreeCpus
from draftline.backend.gpu_context import GpuContext
from draftline.backend.heads import AssistantContext, DFlashContext, EagleContext, HeadContext, MtpContext
from draftline.backend.kernels import loader as kernels
from draftline.backend.kernels.build import FORMATS
from draftline.backend.kernels.errors import UnavailableError
from draftline.backend.kernels.native import Kernels, Streaming
from draftline.backend.thread_pool import ThreadPool
from draftline.backend.thread_tuner import ThreadTuner
from draftline.backend.threads import default_threads, most_threads
from draftline.backend.weights import Weights
from draftline.drafting.cost_model import STEEP
from draftline.errors import InputError, NoRoomError
from draftline.placement import kernel_choice, memory, notes, streaming
from draftline.placement.layer_skip import layers_to_skip
from draftline.placement.pair import Pair, find_main
from draftline.placement.placer import Placement, Placer, context_for, device_needs
from draftline.reporting import Reporter
from draftline.settings.schema import Settings

_HEADS: dict[str, type[HeadContext]] = {
    "MTP": MtpContext,
    "EAGLE-3": EagleContext,
    "DFlash": DFlashContext,
    "assistant": AssistantContext,
}


class Loader:
    def __init__(
        self, settings: Settings, reporter: Reporter, batch_size: int = 1, promised: int = 0
    ) -> None:
        """`batch_size` is how many requests to have room for, unless `--parallel` says.

        `promised` is the memory that other loaded models have yet to take.
        """
        self.threads = settings.threads or default_threads()
        self.abort = library.AbortFlag()
        """Ends the passes of every model that is loaded here."""
        self._free_cpus = FreeCpus()
        self._available = max(memory.available() - promised, 0)
        """The free memory before either model loads. Later readings miss copies that the first pass makes."""
        self.placer = Placer(settings, settings.parallel or batch_size, self._available)
        self._settings = settings
        self._reporter = reporter
        library.echo_log(settings.verbose)

    def lacks_room(self, pair: Pair) -> bool:
        """Whether the pair would run faster if another model gave up its memory, here or on a GPU."""
        if self._settings.rpc:
            return False
        placements = self.placer.placements(pair)
        needed = sum(one.host_weights + one.host_cache for one in placements) + memory.RESERVE
        is_squeezed = self._settings.gpu_layers is None and placements[0].computes_on_cpu
        is_overfull = any(need > device.free for device, need in device_needs(placements).items())
        return (
            needed + memory.margin() > self._available
            or is_overfull
            or bool(is_squeezed and self.placer.devices)
        )

    def main(self, pair: Pair) -> Context:
        """Loads the main model. Memory is set aside for the draft too, though it is not loaded yet."""
        placements = self.placer.placements(pair)
        on_devices = notes.on_devices(placements, self._settings, self.placer.devices)
        for note in (*self.thread_notes(), *on_devices, *notes.on_memory(placements)):
            self._reporter.note(note)
        if pair.draft and pair.draft.part == "self":
            self.check_self_drafting(placements[0])
        self.placer.loaded_main, context = self._load_fitted(pair, None)
        return context

    def draft(self, pair: Pair, main: Context) -> Context:
        notes.on_memory(self.placer.placements(pair))  # It raises if there is no room.
        return self._load_fitted(pair, main)[1]

    def check_self_drafting(self, main: Placement) -> None:
        chosen, cause = self.choose_kernels(main)
        if not chosen or main.offload or kernel_choice.covered_share(main.header) < 1:
            raise InputError(
                "--draft self skips layers inside draftline's CPU kernels, which do not run all of "
                f"{main.header.path.name}{f' ({cause})' if cause else ''}: choose another --draft, or none."
            )

    def thread_notes(self) -> list[str]:
        if self.threads <= (cpus := os.cpu_count() or self.threads):
            return []
        return [f"--threads {self.threads} is more than the {cpus} CPUs here, which is much slower."]

    def choose_kernels(self, placement: Placement) -> tuple[Kernels | None, str]:
        """Returns our kernels and an empty string, or None and the reason for not using them."""
        header, forced = placement.header, self._settings.instruction_set != "auto"
        required = placement.is_main and (self._settings.kernels == "on" or forced)
        if self._settings.kernels == "off":
            return None, "--kernels is off"
        if not placement.computes_on_cpu:
            cause, fix = f"no layer of {header.path.name} is on the CPU", "lower --gpu-layers"
        elif not kernel_choice.covered_share(header):
            cause, fix = f"draftline's cover only {', '.join(FORMATS)}", "choose such a quant"
        elif isinstance(ours := self._kernels, UnavailableError):
            cause, fix = ours.cause, ours.fix
        elif required or kernel_choice.pays(header, ours, self.threads, self._reporter):
            return ours, ""
        else:
            cause = "draftline's would not make it faster here"
            fix = "use --kernels on to have them all the same"
        if required:
            asked = f"--instruction-set {self._settings.instruction_set}" if forced else "--kernels on"
            raise InputError(f"{asked} cannot be met, as {cause}: {fix}.")
        return None, f"{cause}: {fix}" if placement.computes_on_cpu else cause

    def streaming(self, placement: Placement, pair: Pair) -> Streaming | None:
        return streaming.plan(placement, self.placer.placements(pair), self._available)

    def second_copy(self, placement: Placement, pair: Pair) -> int:
        """Returns the bytes that packing adds, where the mapped weights stay in use. It is 0 without room."""
        if not (placement.is_staged and self.choose_kernels(placement)[0]) or placement.header.part:
            return 0
        everyone = self.placer.placements(pair)
        needed = sum(one.host_weights * (1 + one.is_staged) + one.host_cache for one in everyone)
        return placement.host_weights if needed + memory.RESERVE + memory.margin() <= self._available else 0

    def estimated_seconds(self, placement: Placement, pair: Pair) -> dict[int, float]:
        """Estimates a pass's seconds by width from this machine's timings, where those apply."""
        on_cpu = not (placement.offload or placement.header.part) and self._settings.kernels != "off"
        if not on_cpu or isinstance(self._kernels, UnavailableError):
            return {}
        sizes = kernel_choice.pass_bytes(placement.header)
        ours, stock = kernel_choice.estimated_seconds(sizes, self._kernels, self.threads, self._reporter)
        curve = ours if self.choose_kernels(placement)[0] else stock
        if streamed := self.streaming(placement, pair):
            return streaming.pass_seconds(curve, placement, streamed) if curve is ours else {}
        # If it started from a very steep curve, `auto` would never try a draft, and so never learn better.
        most = 2 * STEEP if curve is ours else STEEP
        return {width: min(seconds, curve[1] * (1 + most * (width - 1))) for width, seconds in curve.items()}

    def _load_fitted(self, pair: Pair, main: Context | None) -> tuple[Placement, Context]:
        """Loads the main model or, given `main`, the draft.

        The fit is an estimate, and other programs take memory too. So when a device runs out of room, the
        model is placed again with less on the devices.
        """
        while True:
            placement = self.placer.placements(pair)[bool(main)]
            try:
                context = self._load(pair, placement, main)
                break
            except NoRoomError:
                if not self.placer.squeeze(pair, placement):
                    raise
        for note in notes.fitted(placement, self._settings, self.placer.devices):
            self._reporter.note(note)
        return placement, context

    def _load(self, pair: Pair, placement: Placement, main: Context | None) -> Context:
        header, settings = placement.header, self._settings
        whole = self.placer.loaded_main if header.part and self.placer.loaded_main else placement
        chosen, cause = self.choose_kernels(whole)
        asked_for = not placement.computes_on_cpu or settings.kernels == "off"
        if placement.is_main and not (chosen or asked_for):
            self._reporter.note(
                f"{header.path.name} runs on llama.cpp's own CPU kernels, which are slower at checking "
                f"drafts, as {cause}."
            )
        threads, tuner = self.threads, None
        if placement.computes_on_cpu and not settings.threads:
            # llama.cpp's own attention gives different results on different thread counts, so there the count
            # changes only on a busy machine. With a device, a pass's time says nothing about threads.
            explores = chosen is not None and not placement.offload
            threads = most_threads() if explores else threads
            tuner = ThreadTuner(threads, self._free_cpus.count, first=self.threads, explores=explores)
        # llama.cpp may repack only a model that fits, as the copy cannot be paged out. Repacking changes its
        # results, so this goes by the total memory, and not by what is free.
        alone = replace(placement, layout=placement.layout._replace(cells=0, windows=0, sequences=1))
        repack = chosen is not None or alone.host_weights + alone.host_cache + memory.RESERVE < memory.total()
        if chosen and placement.is_staged:
            repack = self.second_copy(placement, pair) > 0
        with_head = pair.head is not None if main else pair.draft is not None and pair.draft.part == "MTP"
        options: dict[str, Any] = {"context_size": placement.context, "layout": placement.layout}
        options |= {"threads": threads, "tuner": tuner, "abort": self.abort, "pool": self._pool}
        if main and header.part == "self":
            self.check_self_drafting(whole)
            skipped = layers_to_skip(main.weights, whole.footprint, self.threads, self._reporter)
            context: Context = Context(main.weights, **options)
            context.skip_layers(skipped)
            context.arithmetic += ("without", *skipped)
            return context
        if main and header.part and main.weights.with_head:
            return MtpContext(main.weights, main, **options)
        with self._reporter.progress(f"Loading {header.path.name}"), ExitStack() as undo:
            weights = Weights(
                header.path,
                kernels=chosen,
                repack=repack and not header.part,
                offload=placement.offload,
                adapters=() if main else settings.lora,
                with_head=with_head,
                streaming=self.streaming(placement, pair) if chosen else None,
            )
            undo.callback(weights.close)
            if main and pair.head:
                context = _HEADS[pair.head](weights, main, **options)
            elif placement.offload and not placement.offload.layers[-1][0].remote:
                context = GpuContext(weights, is_draft=bool(main), **options)
            else:
                context = Context(weights, **options)
            undo.pop_all()
        return context

    @cached_property
    def _pool(self) -> ThreadPool:
        return ThreadPool(self._settings.threads or most_threads())

    @cached_property
    def _kernels(self) -> Kernels | UnavailableError:
        try:
            return kernels.load(self._reporter, self._settings.instruction_set)
        except UnavailableError as error:
            return error


def main_context(settings: Settings, reporter: Reporter) -> int:
    """The context that the main model would get, without loading it."""
    return context_for(find_main(settings, reporter).main, settings.ctx_size)
