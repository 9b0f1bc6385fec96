"""The planner's state: pass costs and acceptance rates. It lasts only as long as the engine.

Nothing is saved, so what one command met, such as a busy machine, cannot mislead the next.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from draftline.drafting.calibration import Calibration, Weights
from draftline.drafting.cost_model import GENTLE, CostModel
from draftline.drafting.drafter_stats import DrafterStats
from draftline.drafting.policies import LOOKUP_DRAFTERS
from draftline.drafting.shared_text import SharedText

USUAL_STEP = 0.1

_FIRST_DOUBT, _HALF_SURE = 0.3, 100
"""Drafted tokens are discounted by this share at first, and by half of it after this many tokens."""

# The starting weights, as `scripts/bench fit` prints them for the SmolLM2 pair. UNREAD is for nodes that no
# model drafter has read, and READ for the others. Another pair moves them within a few rounds. An unlisted
# drafter starts as `model` does if it runs a model, and otherwise as `repeats`. The weights of the last
# three are not fitted: they take the drafter's confidence at face value.
_UNREAD_BIAS, _READ_BIAS = -0.69, -1.82
_UNREAD: dict[str, Weights] = {
    "model": (0, 0, 0, 0),
    "repeats": (0.86, -0.46, 0.79, 1.12),
    "phrases": (0.51, 0.41, 0.44, -0.06),
    "prediction": (0.69, 0, 1, 1),
    "copies": (0.69, 0, 1, 1),
    "grammar": (0.69, 0, 1, 1),
}
_READ: dict[str, Weights] = {
    "model": (3.64, -0.11, 0.91, 0.59),
    "repeats": (0.3, -0.2, 0.4, 0.64),
    "phrases": (0.84, 0.83, 0.12, 0.15),
    "prediction": (1.2, 0, 0.6, 1),
    "copies": (1.2, 0, 0.6, 1),
    "grammar": (0.6, 0, 0.3, 0.5),
}


@dataclass(frozen=True)
class Priors:
    """What is expected of a pair before any of its passes has been timed. No absolute time is in it."""

    main_shape: Mapping[int, float] = field(default_factory=dict)
    draft_shape: Mapping[int, float] = field(default_factory=dict)
    """The cost of a pass by width, in any unit. Either shape may be empty."""
    draft_step: float = USUAL_STEP
    """The cost of a draft model's pass of one token, as a share of the main model's."""
    on_gpu: bool = False
    """If so, a prompt's pass may cost as much as one token or as many, and is nothing to go by."""


class PlannerState:
    """`models` names the model drafters. `slope` is assumed for costs that are not known."""

    def __init__(self, priors: Priors, models: Iterable[str], slope: float = GENTLE) -> None:
        self.main = CostModel(slope, priors.main_shape)
        self.drafters = {name: DrafterStats(slope, priors.draft_shape, priors.draft_step) for name in models}
        self.text = SharedText()
        self.seen = 0
        """How many of the main model's picks it has learnt from."""
        like = dict.fromkeys(self.drafters, "model") | dict.fromkeys(LOOKUP_DRAFTERS, "repeats")
        self.unread = Calibration(
            _UNREAD_BIAS, {name: _UNREAD.get(name, _UNREAD[like[name]]) for name in like}
        )
        self.read = Calibration(
            _READ_BIAS,
            {name: _READ.get(name, _READ[like[name]]) for name in like},
            doubted=next(iter(self.drafters), None),
        )

    @property
    def trust(self) -> float:
        """What a drafted token counts for, beside a sure one.

        While little is known, the guesses that look best do worse than they look. Where drafts barely pay,
        that would lose time.
        """
        return 1 - _FIRST_DOUBT * _HALF_SURE / (_HALF_SURE + self.seen)
