"""`--kernels auto`: whether one model is faster on draftline's kernels or on llama.cpp's."""

from collections import Counter

from gguf import GGMLQuantizationType

from draftline.backend.kernels.loader import FORMATS, Kernels
from draftline.errors import DraftlineError
from draftline.models import format_costs
from draftline.models.header import Header
from draftline.reporting import Reporter

# Below these there is less to gain than measuring would cost: bytes in a pass, and a format's share of them.
_SMALL_MODEL, _SMALL_SHARE = 32 * 2**20, 0.02

# A tie, within the noise of a short measurement, goes to the kernels. They keep the text the same, and
# gain more at longer contexts than the measurement sees.
_TIE = 1.05


def pass_bytes(header: Header) -> Counter[tuple[str, bool]]:
    """The weights that one token multiplies by, for each format and whether the kernels would take them."""
    experts_used = header.number("expert_used_count") / (header.number("expert_count") or 1) or 1
    sizes: Counter[tuple[str, bool]] = Counter()
    for name, matrix in header.matrices.items():
        # Embeddings are only looked up, unless the output shares them.
        if "token_embd" not in name or (
            name == "token_embd.weight" and "output.weight" not in header.matrices
        ):
            covered = matrix.format in FORMATS and not matrix.stacked
            sizes[matrix.format, covered] += round(matrix.size * (experts_used if matrix.stacked else 1))
    return sizes


def covered_share(header: Header) -> float:
    sizes = pass_bytes(header)
    return sum(size for (_, covered), size in sizes.items() if covered) / (sizes.total() or 1)


def pays(header: Header, kernels: Kernels, threads: int, reporter: Reporter) -> bool:
    """Judged on a pass of one token and on one of several, as a draft model reads trees too.

    The strategy has no say, or changing it could change the kernels, and with them the text.
    """
    sizes = pass_bytes(header)
    measurable = all(name in GGMLQuantizationType.__members__ for name, _ in sizes)
    ours = stock = 0.0
    try:
        for (name, covered), size in sizes.items():
            if measurable and sizes.total() >= _SMALL_MODEL and size >= _SMALL_SHARE * sizes.total():
                costs = format_costs.costs_of(name, kernels, threads, reporter)
                with_ours = costs.kernels if covered else costs.stock_unpacked
                ours += size * sum(with_ours)
                stock += size * sum(costs.stock)
    except (OSError, DraftlineError):  # No room for the stand-in, or llama.cpp will not run it.
        stock = 0
    return ours <= _TIE * stock if stock else covered_share(header) > 0.5
