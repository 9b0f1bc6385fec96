"""Estimates a model's passes on our kernels and on llama.cpp's, which decides `--kernels auto`."""

from collections import Counter

from draftline.backend.kernels.build import FORMATS
from draftline.backend.kernels.native import Kernels
from draftline.errors import DraftlineError
from draftline.models.formats import SIZES
from draftline.models.header import Header
from draftline.placement import format_costs
from draftline.reporting import Reporter

# Timing costs more than it gains for a pass of fewer bytes than this, or a format with a smaller share.
_SMALL_MODEL, _SMALL_SHARE = 32 * 2**20, 0.02

# A tie, within the noise of a short measurement, goes to the kernels. They keep the text the same, and
# gain more at longer contexts than the measurement sees.
_TIE = 1.05
_JUDGED_WIDTHS = (1, 5)


def pass_bytes(header: Header) -> Counter[str]:
    """Returns the bytes of weights that one token is multiplied by, for each format."""
    sizes: Counter[str] = Counter()
    experts_used = header.number("expert_used_count") / (header.number("expert_count") or 1) or 1
    tied = "output.weight" not in header.matrices
    for name, matrix in header.matrices.items():
        # Embeddings are only looked up, unless the output shares them.
        if "token_embd" not in name or (tied and name == "token_embd.weight"):
            sizes[matrix.format] += round(matrix.size * (experts_used if matrix.stacked else 1))
    return sizes


def covered_share(header: Header) -> float:
    sizes = pass_bytes(header)
    return sum(size for name, size in sizes.items() if name in FORMATS) / (sizes.total() or 1)


def is_worth_timing(sizes: Counter[str]) -> bool:
    return sizes.total() >= _SMALL_MODEL and sizes.keys() <= SIZES.keys()


def estimated_seconds(
    sizes: Counter[str], kernels: Kernels, threads: int, reporter: Reporter
) -> tuple[dict[int, float], dict[int, float]]:
    """Estimates a pass's seconds by width, on our kernels and on llama.cpp's.

    `sizes` comes from `pass_bytes`. Both results are empty if there are no timings.
    """
    if not is_worth_timing(sizes):
        return {}, {}
    large = Counter({name: size for name, size in sizes.items() if size >= _SMALL_SHARE * sizes.total()})
    ours, stock = dict.fromkeys(format_costs.WIDTHS, 0.0), dict.fromkeys(format_costs.WIDTHS, 0.0)
    for name, size in large.items():
        try:
            costs = format_costs.costs_of(name, kernels, threads, reporter)
        except (OSError, DraftlineError):  # No room for the stand-in, or llama.cpp will not run it.
            costs = None
        if costs is None:
            return {}, {}
        own = costs.kernels if name in FORMATS else costs.stock_unpacked
        for width in format_costs.WIDTHS:
            ours[width] += own[width] * size * sizes.total() / large.total()
            stock[width] += costs.stock[width] * size * sizes.total() / large.total()
    return ours, stock


def pays(header: Header, kernels: Kernels, threads: int, reporter: Reporter) -> bool:
    """Returns whether to use our kernels, judged on a pass of one token plus one of several.

    That holds for a draft model too, as it also reads trees. The strategy has no say, or changing it could
    change the kernels, and with them the text.
    """
    ours, stock = estimated_seconds(pass_bytes(header), kernels, threads, reporter)
    if not stock:
        return covered_share(header) > 0.5
    return sum(ours[width] - _TIE * stock[width] for width in _JUDGED_WIDTHS) <= 0
