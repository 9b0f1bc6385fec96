"""What `auto` knows of a pair before its first round: from the last command, or from timings."""

import math
from dataclasses import asdict, replace
from typing import Any

from draftline import records
from draftline.backend.model import LlamaModel
from draftline.models.loader import Loader
from draftline.models.pair import Pair
from draftline.speculation.model import MAX_WIDTH
from draftline.speculation.planning.costs import roofline
from draftline.speculation.planning.experience import Knowledge

_LARGEST_WEIGHT = 50


class PairMemory:
    """For one pair of files, run in one way on this machine."""

    def __init__(self, pair: Pair, loader: Loader, main: LlamaModel) -> None:
        self._pair, self._loader, self._on_kernels = pair, loader, main.uses_kernels
        placements = [
            (records.file_identity(one.header.path), one.gpu_layers) for one in loader.placements(pair)
        ]
        self._path = records.path_for("planner", placements, loader.threads, main.kernel_build)

    def recall(self) -> Knowledge:
        try:
            known = _checked(**records.read(self._path))
        except (TypeError, ValueError, AttributeError):
            known = Knowledge()
        for name, placement in zip(
            ("main_seconds", "draft_seconds"), self._loader.placements(self._pair), strict=False
        ):
            # A curve is foreseen only if none was kept: that may take a measurement.
            curve = getattr(known, name) or self._loader.foreseen_seconds(placement)
            curves: dict[str, Any] = {name: roofline(curve) if self._on_kernels else curve}
            known = replace(known, **curves)
        return known

    def keep(self, known: Knowledge) -> None:
        records.write(self._path, asdict(known))


def _checked(main_seconds: Any, draft_seconds: Any, hits: Any, unread: Any, read: Any) -> Knowledge:
    curves = [
        {int(width): float(seconds) for width, seconds in one.items()}
        for one in (main_seconds, draft_seconds)
    ]
    sound = (
        all(
            1 in curve and 1 <= width <= MAX_WIDTH and 0 < curve[width] < math.inf
            for curve in curves
            for width in curve
        )
        and all(0 <= share <= 1 for share in hits)
        and all(abs(weight) < _LARGEST_WEIGHT for weight in (*unread, *read))
    )
    if not sound:
        raise ValueError("out of range")
    return Knowledge(curves[0], curves[1], list(hits), list(unread), list(read))
