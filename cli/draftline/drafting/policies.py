"""Turns a request's settings into its drafting policy: the shape of its drafts, and its drafters."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from draftline.decoding.job import Job
from draftline.decoding.proposal import Proposal
from draftline.drafting.drafters.drafter import Drafter, ModelDrafter, Source
from draftline.drafting.drafters.forced_text import ForcedText
from draftline.drafting.drafters.grammar_filter import GrammarFilter
from draftline.drafting.drafters.phrases import Phrases
from draftline.drafting.drafters.prediction import Copies, Prediction
from draftline.drafting.drafters.repeats import Repeats
from draftline.drafting.shared_text import OwnText

LOOKUP_DRAFTERS: dict[str, Callable[[OwnText, Job], Drafter]] = {
    Repeats.name: lambda own, job: Repeats(own.answers),
    Phrases.name: lambda own, job: Phrases(own.phrases, job.sampler),
    Prediction.name: lambda own, job: Prediction(job.prediction, job.prompt_length),
    Copies.name: lambda own, job: Copies(job.copies, job.prompt_length),
    ForcedText.name: lambda own, job: ForcedText(job.sampler.constraint),
}


@dataclass
class Policy:
    """The shape of one request's drafts, and the drafters that make them.

    `fixed` drafts a chain as long as the settings say. `auto` drafts a tree, or a chain of a planned length
    when the rejection rule needs sampled tokens. `off` has no drafters.
    """

    shape: Literal["none", "fixed chain", "planned chain", "tree"]
    models: dict[str, ModelDrafter] = field(default_factory=dict)
    lookups: list[Drafter] = field(default_factory=list)
    reserves: tuple[str, ...] = ()
    """Lookup drafters that guess and learn only while no model one is in use."""
    last_chain: tuple[int, Proposal] | None = None
    """The length of the history when the last planned chain was drafted, and that chain."""

    @property
    def drafters(self) -> list[Drafter]:
        return [*self.models.values(), *self.lookups]

    @property
    def is_planned(self) -> bool:
        return self.shape in ("planned chain", "tree")


def policy_for(job: Job, sources: Mapping[str, Source], own: OwnText) -> Policy:
    settings, sampler = job.settings, job.sampler
    if settings.strategy == "off":
        return Policy("none")
    models = [name for name in sources if settings.drafts_with(name)]
    has_input = {
        Prediction.name: bool(job.prediction.tokens),
        Copies.name: bool(job.copies.tokens),
        ForcedText.name: bool(sampler.constraint),
    }
    lookups = [name for name in LOOKUP_DRAFTERS if settings.drafts_with(name) and has_input.get(name, True)]
    policy = Policy("fixed chain" if settings.strategy == "fixed" else "tree")
    if models and policy.shape == "tree" and settings.accept == "rejection" and sampler.temperature:
        policy.shape = "planned chain"
    if policy.shape != "tree" and job.prediction.tokens:  # A chain comes from one drafter.
        models, lookups = [], [Prediction.name]
        if policy.shape == "planned chain":  # A prediction is not sampled, so it needs no chain.
            policy.shape = "tree"
    elif policy.shape != "tree":
        models, lookups = models[:1], [name for name in lookups if name == Repeats.name and not models]
    policy.models = {name: sources[name].join(job) for name in models}
    # Phrases are old guesses of the two models, and add nothing to the draft model's fresh ones.
    policy.reserves = () if settings.drafters else (Phrases.name,)
    for name in lookups:
        drafter = LOOKUP_DRAFTERS[name](own, job)
        policy.lookups.append(GrammarFilter(drafter, sampler.constraint) if sampler.constraint else drafter)
    return policy
