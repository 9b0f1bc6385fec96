"""The planner's state: pass costs and acceptance rates. Part of it is saved between commands."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from draftline.drafting.calibration import Calibration, Weights
from draftline.drafting.cost_model import GENTLE, CostModel
from draftline.drafting.drafter_stats import DrafterStats
from draftline.drafting.policies import LOOKUP_DRAFTERS
from draftline.drafting.shared_text import SharedText

# The starting weights, as `scripts/bench fit` prints them for the SmolLM2 pair. UNREAD is for nodes that no
# model drafter has read, and READ for the others. Another pair moves them within a few rounds. An unlisted
# drafter starts as `model` does if it runs a model, and otherwise as `repeats`. The weights of `prediction`
# and `grammar` are not fitted: they take the drafter's confidence at face value.
_UNREAD_BIAS, _READ_BIAS = -0.69, -1.82
_UNREAD: dict[str, Weights] = {
    "model": (0, 0, 0, 0),
    "repeats": (0.86, -0.46, 0.79, 1.12),
    "phrases": (0.51, 0.41, 0.44, -0.06),
    "prediction": (0.69, 0, 1, 1),
    "grammar": (0.69, 0, 1, 1),
}
_READ: dict[str, Weights] = {
    "model": (3.64, -0.11, 0.91, 0.59),
    "repeats": (0.3, -0.2, 0.4, 0.64),
    "phrases": (0.84, 0.83, 0.12, 0.15),
    "prediction": (1.2, 0, 0.6, 1),
    "grammar": (0.6, 0, 0.3, 0.5),
}


@dataclass(frozen=True)
class SavedState:
    """What is known of a pair on this machine before a request. Any part may be empty. No text is in it."""

    main_seconds: dict[int, float] = field(default_factory=dict)
    """The seconds of a pass of the main model, by width."""
    draft_seconds: dict[str, dict[int, float]] = field(default_factory=dict)
    acceptance: dict[str, list[float]] = field(default_factory=dict)
    """`draft_seconds` and `acceptance` are keyed by the name of a model drafter."""
    unread: list[float] = field(default_factory=list)
    read: list[float] = field(default_factory=list)
    """The calibrations' weights: `read` for nodes that a model drafter has read, `unread` for the rest."""


class PlannerState:
    """`models` names the model drafters. `slope` is assumed for costs that are not known."""

    def __init__(self, known: SavedState, models: Iterable[str], slope: float = GENTLE) -> None:
        self.main = CostModel(slope, known.main_seconds)
        self.drafters = {
            name: DrafterStats(slope, known.draft_seconds.get(name, {}), known.acceptance.get(name, ()))
            for name in models
        }
        self.text = SharedText()
        like = dict.fromkeys(self.drafters, "model") | dict.fromkeys(LOOKUP_DRAFTERS, "repeats")
        self.unread = Calibration(
            _UNREAD_BIAS, {name: _UNREAD.get(name, _UNREAD[like[name]]) for name in like}
        )
        self.read = Calibration(
            _READ_BIAS,
            {name: _READ.get(name, _READ[like[name]]) for name in like},
            doubted=next(iter(self.drafters), None),
        )
        self.unread.resume(known.unread)
        self.read.resume(known.read)

    def saved(self) -> SavedState:
        return SavedState(
            self.main.curve(),
            {name: stats.costs.curve() for name, stats in self.drafters.items()},
            {name: stats.acceptance.tolist() for name, stats in self.drafters.items()},
            self.unread.weights,
            self.read.weights,
        )
