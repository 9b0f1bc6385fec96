"""Estimates whether a draft model pays, and if it is better in four bits: right less often, but cheaper."""

from collections import Counter
from collections.abc import Mapping

from draftline.backend import devices
from draftline.backend.kernels import loader
from draftline.backend.kernels.errors import UnavailableError
from draftline.backend.threads import default_threads
from draftline.models.formats import SIZES
from draftline.models.header import Header
from draftline.placement import kernel_choice
from draftline.reporting import Reporter
from draftline.settings.schema import Settings

# How often a draft's first guess is right, in Q8_0 and in Q4_0. The first is what `scripts/bench fit` prints
# for the SmolLM2 pair. Over the same greedy answers to half of its prompts, Q4_0 was right 3 points less
# often.
_ACCEPTANCE_8, _ACCEPTANCE_4 = 0.71, 0.68

# A model of another family is assumed to be right less often. It must promise enough to be worth a download,
# and to beat repeated text, which costs nothing.
_ACCEPTANCE_BORROWED, _LEAST_GAIN = 0.6, 1.15


def four_bits_win(main: Header, draft: Header, settings: Settings, reporter: Reporter) -> bool:
    """Returns whether `draft`, given in Q8_0, should be faster in Q4_0. Without timings, it is not."""
    if not (timings := _timings(main, kernel_choice.pass_bytes(draft), settings, reporter)):
        return False
    passes, step_8, step_4 = timings
    return best_rate(passes, step_4, _ACCEPTANCE_4) > best_rate(passes, step_8, _ACCEPTANCE_8)


def borrowing_pays(main: Header, draft_bytes: int, settings: Settings, reporter: Reporter) -> bool:
    """Returns whether another family's model, of that size in Q8_0, should speed `main` up.

    Without timings, it must be at most a quarter of what a pass of `main` reads.
    """
    share = draft_bytes / (kernel_choice.pass_bytes(main).total() or 1)
    if share > 1 / 2:
        return False
    if not (timings := _timings(main, Counter({"Q8_0": draft_bytes}), settings, reporter)):
        return share <= 1 / 4
    passes, *steps = timings
    return best_rate(passes, min(steps), _ACCEPTANCE_BORROWED) * passes[1] >= _LEAST_GAIN


def _timings(
    main: Header, eight: Counter[str], settings: Settings, reporter: Reporter
) -> tuple[dict[int, float], float, float] | None:
    """Returns the seconds of the main model's passes by width, and of a draft step in Q8_0 and in Q4_0."""
    on_gpu = (settings.rpc or devices.local_gpus()) and settings.gpu_layers != 0
    if on_gpu or settings.kernels == "off" or not kernel_choice.is_worth_timing(eight):
        return None
    try:
        kernels = loader.load(reporter, settings.instruction_set)
    except UnavailableError:
        return None
    four = Counter({"Q4_0": eight.total() * SIZES["Q4_0"].bytes // SIZES["Q8_0"].bytes})
    threads = settings.threads or default_threads()
    passes, steps_8, steps_4 = (
        kernel_choice.estimated_seconds(sizes, kernels, threads, reporter)[0]
        for sizes in (kernel_choice.pass_bytes(main), eight, four)
    )
    return (passes, steps_8[1], steps_4[1]) if passes and steps_8 and steps_4 else None


def best_rate(passes: Mapping[int, float], step: float, acceptance: float) -> float:
    """Returns tokens a second at the best chain length (Leviathan, arXiv 2211.17192).

    `passes` has the main model's seconds by width, and `step` is the seconds of one draft step.
    """
    return max(
        (1 - acceptance**width) / (1 - acceptance) / (seconds + (width - 1) * step)
        for width, seconds in passes.items()
    )
