"""`--kernels auto`: whether one model is faster on draftline's kernels or on llama.cpp's."""

from collections import Counter
from collections.abc import Iterator

from gguf import GGMLQuantizationType

from draftline.backend.kernels.build import FORMATS
from draftline.backend.kernels.library import Kernels
from draftline.errors import DraftlineError
from draftline.models import format_costs
from draftline.models.header import Header, Matrix
from draftline.reporting import Reporter

# Below these there is less to gain than measuring would cost: bytes in a pass, and a format's share of them.
_SMALL_MODEL, _SMALL_SHARE = 32 * 2**20, 0.02

# A tie, within the noise of a short measurement, goes to the kernels. They keep the text the same, and
# gain more at longer contexts than the measurement sees.
_TIE = 1.05


def pass_bytes(header: Header) -> Counter[str]:
    """The bytes that one token multiplies by, in each format."""
    sizes: Counter[str] = Counter()
    for matrix, share in _used(header):
        sizes[matrix.format] += round(matrix.size * share)
    return sizes


def pass_weights(header: Header) -> int:
    return round(sum(matrix.weights * share for matrix, share in _used(header)))


def _used(header: Header) -> Iterator[tuple[Matrix, float]]:
    """The matrices that one token multiplies by, and how much of each."""
    experts_used = header.number("expert_used_count") / (header.number("expert_count") or 1) or 1
    tied = "output.weight" not in header.matrices
    for name, matrix in header.matrices.items():
        # Embeddings are only looked up, unless the output shares them.
        if "token_embd" not in name or (tied and name == "token_embd.weight"):
            yield matrix, experts_used if matrix.stacked else 1


def covered_share(header: Header) -> float:
    sizes = pass_bytes(header)
    return sum(size for name, size in sizes.items() if name in FORMATS) / (sizes.total() or 1)


def pays(header: Header, kernels: Kernels, threads: int, reporter: Reporter) -> bool:
    """Judged on a pass of one token and on one of several, as a draft model reads trees too.

    The strategy has no say, or changing it could change the kernels, and with them the text.
    """
    sizes = pass_bytes(header)
    measurable = all(name in GGMLQuantizationType.__members__ for name in sizes)
    ours = stock = 0.0
    try:
        for name, size in sizes.items():
            if measurable and sizes.total() >= _SMALL_MODEL and size >= _SMALL_SHARE * sizes.total():
                costs = format_costs.costs_of(name, kernels, threads, reporter)
                with_ours = costs.kernels if name in FORMATS else costs.stock_unpacked
                ours += size * sum(with_ours)
                stock += size * sum(costs.stock)
    except (OSError, DraftlineError):  # No room for the stand-in, or llama.cpp will not run it.
        stock = 0
    return ours <= _TIE * stock if stock else covered_share(header) > 0.5
