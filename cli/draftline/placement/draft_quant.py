"""Decides whether a draft model is better in four bits, where it is right less often but costs less."""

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


def four_bits_win(main: Header, draft: Header, settings: Settings, reporter: Reporter) -> bool:
    """Returns whether `draft`, given in Q8_0, should be faster in Q4_0. Without timings, it is not."""
    eight = kernel_choice.pass_bytes(draft)
    on_gpu = (settings.rpc or devices.local_gpus()) and settings.gpu_layers != 0
    if on_gpu or settings.kernels == "off" or not kernel_choice.is_worth_timing(eight):
        return False
    try:
        kernels = loader.load(reporter, settings.instruction_set)
    except UnavailableError:
        return False
    four = Counter({"Q4_0": eight.total() * SIZES["Q4_0"].bytes // SIZES["Q8_0"].bytes})
    threads = settings.threads or default_threads()
    passes, steps_8, steps_4 = (
        kernel_choice.estimated_seconds(sizes, kernels, threads, reporter)[0]
        for sizes in (kernel_choice.pass_bytes(main), eight, four)
    )
    if not (passes and steps_8 and steps_4):
        return False
    return best_rate(passes, steps_4[1], _ACCEPTANCE_4) > best_rate(passes, steps_8[1], _ACCEPTANCE_8)


def best_rate(passes: Mapping[int, float], step: float, acceptance: float) -> float:
    """Returns tokens a second at the best chain length (Leviathan, arXiv 2211.17192).

    `passes` has the main model's seconds by width, and `step` is the seconds of one draft step.
    """
    return max(
        (1 - acceptance**width) / (1 - acceptance) / (seconds + (width - 1) * step)
        for width, seconds in passes.items()
    )
