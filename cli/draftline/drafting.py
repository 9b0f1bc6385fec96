"""From one request's settings to the loop that serves it."""

import secrets
import time
from collections.abc import Callable, Container
from dataclasses import dataclass, field

from draftline.settings.schema import DEFAULT_LENIENCE, Settings
from draftline.speculation.acceptance import RULES
from draftline.speculation.constraint import Constraint
from draftline.speculation.draft import Strategy
from draftline.speculation.drafters.drafter import Drafter
from draftline.speculation.drafters.legal import Legal
from draftline.speculation.drafters.likely_tokens import LikelyTokens
from draftline.speculation.drafters.model import DraftModel
from draftline.speculation.drafters.phrases import Phrases
from draftline.speculation.drafters.repeats import Repeats
from draftline.speculation.loop import Loop
from draftline.speculation.model import CachedModel
from draftline.speculation.planning.costs import GENTLE
from draftline.speculation.planning.experience import Experience, Knowledge
from draftline.speculation.planning.planner import Limits
from draftline.speculation.planning.reader import Reader
from draftline.speculation.sampling import Sampler
from draftline.speculation.strategies.auto import Auto
from draftline.speculation.strategies.auto_chain import AutoChain
from draftline.speculation.strategies.fixed import Fixed, FixedRepeats


@dataclass
class Drafting:
    """What outlives a request: the two caches, and what `auto` has learnt."""

    main: CachedModel
    end_tokens: Container[int]
    draft: CachedModel | None = None
    clock: Callable[[], float] = time.perf_counter
    slope: float = GENTLE
    known: Knowledge = field(default_factory=Knowledge)
    """What `auto` starts from, and goes back to when it forgets."""
    likely: LikelyTokens | None = None
    """For the draft model."""
    experience: Experience = field(init=False)

    def __post_init__(self) -> None:
        self.start_from(self.known)

    def start_from(self, known: Knowledge) -> None:
        self.known, self.experience = known, Experience.starting_from(known, self.slope)

    def loop(self, settings: Settings, constraint: Constraint | None = None) -> Loop:
        sampler = _sampler(settings, constraint)
        rule = RULES[settings.accept](DEFAULT_LENIENCE if settings.lenience is None else settings.lenience)
        return Loop(self.main, self._strategy(settings, sampler), sampler, rule, self.end_tokens, self.clock)

    def forget(self) -> None:
        self.start_from(self.known)
        for model in filter(None, (self.main, self.draft)):
            model.clear()
        if self.likely:
            self.likely.forget()

    def _strategy(self, settings: Settings, sampler: Sampler) -> Strategy:
        if settings.strategy == "off":
            return Strategy()
        longest, shortest = settings.longest_draft, settings.draft_min
        model = None
        if self.draft and settings.drafts_with("model"):
            # Under the other rules the text depends on the drafts, so those must not depend on earlier
            # requests.
            likely = self.likely if settings.accept == "exact" and not sampler.constraint else None
            if self.likely and not likely:
                self.likely.score_all()
            model = DraftModel(self.draft, sampler, self.main.vocab_size, settings.draft_p_min, likely)
        chain = model and Fixed(model, sampler, self.end_tokens, longest, shortest)
        free: list[Drafter] = [Repeats(), Phrases(self.experience.pool, sampler)]
        if sampler.constraint:
            free = [Legal(drafter, sampler.constraint) for drafter in free]
        if settings.strategy == "fixed":
            return chain or FixedRepeats(free[0], self.end_tokens, longest, shortest, settings.draft_p_min)
        if chain and settings.accept == "rejection" and sampler.temperature:
            return AutoChain(chain, Reader(chain.model, self.experience.planner, self.clock))
        drafters = [drafter for drafter in (model, *free) if drafter and settings.drafts_with(drafter.name)]
        limits = Limits(longest, shortest)
        return Auto(self.main, drafters, self.experience, sampler, self.end_tokens, limits, self.clock)


def _sampler(settings: Settings, constraint: Constraint | None) -> Sampler:
    return Sampler(
        seed=secrets.randbits(32) if settings.seed is None else settings.seed,
        temperature=settings.temperature,
        top_k=settings.top_k,
        top_p=settings.top_p,
        min_p=settings.min_p,
        repeat_penalty=settings.repeat_penalty,
        presence_penalty=settings.presence_penalty,
        frequency_penalty=settings.frequency_penalty,
        constraint=constraint,
    )
