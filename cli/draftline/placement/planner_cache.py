"""Saves the planner's state between commands. For a new pair, it estimates the costs of passes instead."""

import math
from dataclasses import asdict, replace
from typing import Any

from draftline.backend.weights import Weights
from draftline.decoding.model import MAX_WIDTH
from draftline.drafting.cost_model import roofline
from draftline.drafting.drafters.draft_model import DraftModel
from draftline.drafting.planner_state import SavedState
from draftline.placement.loading import Loader
from draftline.placement.pair import Pair
from draftline.placement.placer import Placement
from draftline.storage import records

_LARGEST_WEIGHT = 50


class PlannerCache:
    """Saves and recalls what the planner learnt about one pair, run in one way on this machine."""

    def __init__(self, pair: Pair, loader: Loader, main: Weights) -> None:
        self._pair, self._loader, self._on_kernels = pair, loader, main.uses_kernels and not main.offload
        placements = [
            (_identity(one), bool(loader.streaming(one, pair))) for one in loader.placer.placements(pair)
        ]
        self._path = records.path_for("planner", placements, loader.threads, main.arithmetic[:2])

    def recall(self) -> SavedState:
        try:
            known = _checked(**records.read(self._path))
        except (TypeError, ValueError, AttributeError):
            known = SavedState()
        main, *draft = self._loader.placer.placements(self._pair)
        name = DraftModel.name
        of_draft = {name: self._curve(known.draft_seconds.get(name), draft[0])} if draft else {}
        return replace(known, main_seconds=self._curve(known.main_seconds, main), draft_seconds=of_draft)

    def keep(self, known: SavedState) -> None:
        records.write(self._path, asdict(known))

    def _curve(self, kept: dict[int, float] | None, placement: Placement) -> dict[int, float]:
        """Returns the saved costs by width. Only without any does it estimate, which may run timings."""
        curve = kept or self._loader.estimated_seconds(placement, self._pair)
        return roofline(curve) if self._on_kernels else curve


def _identity(one: Placement) -> tuple[object, ...]:
    """Returns a placement's key. It omits the layer split, which follows free memory: costs soon adapt."""
    places = [device.label for device, _ in one.offload.layers], one.computes_on_cpu
    cache_types = one.layout.key_type, one.layout.value_type
    return records.file_identity(one.header.path), one.header.part, places, *cache_types


def _checked(main_seconds: Any, draft_seconds: Any, acceptance: Any, unread: Any, read: Any) -> SavedState:
    """Raises if a saved value is out of range."""
    are_shares = all(0 <= share <= 1 for shares in acceptance.values() for share in shares)
    if not (are_shares and all(abs(weight) < _LARGEST_WEIGHT for weight in (*unread, *read))):
        raise ValueError
    drafts = {name: _checked_curve(curve) for name, curve in draft_seconds.items()}
    return SavedState(_checked_curve(main_seconds), drafts, acceptance, list(unread), list(read))


def _checked_curve(saved: Any) -> dict[int, float]:
    curve = {int(width): float(seconds) for width, seconds in saved.items()}
    if not all(1 in curve and 1 <= width <= MAX_WIDTH and 0 < curve[width] < math.inf for width in curve):
        raise ValueError
    return curve
