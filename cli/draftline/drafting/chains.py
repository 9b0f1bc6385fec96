"""The classic draft: one drafter continues the text, a token at a time."""

from collections.abc import Iterable, Mapping

from draftline.decoding.job import Job
from draftline.decoding.model import Logits
from draftline.decoding.proposal import Draw, Proposal
from draftline.decoding.proposer import Load
from draftline.drafting.draft_passes import DraftPasses
from draftline.drafting.drafters.drafter import Ask, Drafter, Node
from draftline.drafting.policies import Policy


def fixed_chains(
    policies: Mapping[Job, Policy], models: Iterable[DraftPasses], load: Load
) -> dict[Job, Proposal]:
    """Returns chains as long as each job's settings say, for as far as the pass has room."""
    depths, room = {}, load.room
    for job in policies:
        depths[job] = min(job.depth, job.settings.longest_draft, room)
        room -= depths[job]
    chains = {job: _guessed_chain(job, one, depths[job]) for job in policies for one in policies[job].lookups}
    for passes in models:
        own = {job: depth for job, depth in depths.items() if passes.source.name in policies[job].models}
        chains |= sampled_chains(passes, own)
    return chains


def sampled_chains(passes: DraftPasses, depths: Mapping[Job, int]) -> dict[Job, Proposal]:
    """Returns a chain for each job from a model drafter. Each pass adds a token to every unfinished chain.

    Tokens are drawn with the main model's own sampler, noise included: the closer the two models, the more
    often they agree.
    """
    name = passes.source.name
    drafters = {job: passes.policies[job].models[name] for job in depths}
    depths = {job: min(depth, drafters[job].room) for job, depth in depths.items()}
    draws: dict[Job, list[Draw]] = {job: [] for job in depths}
    tips = {
        job: Node(job.history, len(job.history))
        for job, depth in depths.items()
        if depth >= max(job.settings.draft_min, 1)
    }

    def draw(job: Job, rows: Logits) -> None:
        node = asked[job]
        if drafters[job].is_sure(rows[0]):
            candidates = job.sampler.candidates(rows[0], node.recent, node.position)
            token = job.sampler.draw(candidates, node.position)
            draws[job].append(Draw(token, candidates))
            if token not in job.end_tokens and len(draws[job]) < depths[job]:
                tips[job] = node.child(token)

    while tips:
        asked, tips = tips, {}
        passes.score([Ask(job, [node]) for job, node in asked.items()], draw)
    return {job: _chain(job, [token for token, _ in own], name, own) for job, own in draws.items()}


def _guessed_chain(job: Job, drafter: Drafter, depth: int) -> Proposal:
    """Returns the chain made of a lookup drafter's best guess at each position."""
    node = Node(job.history, len(job.history))
    tokens: list[int] = []
    while len(tokens) < depth and (guesses := drafter.guess(node)):
        token, confidence = guesses[0]
        if confidence < job.settings.draft_p_min:
            break
        tokens.append(token)
        if token in job.end_tokens:
            break
        node = node.child(token)
    return _chain(job, tokens, drafter.name, [])


def _chain(job: Job, tokens: list[int], source: str, draws: list[Draw]) -> Proposal:
    tokens = tokens if len(tokens) >= job.settings.draft_min else []
    return Proposal(tokens, range(len(tokens)), [source] * len(tokens), dict(enumerate(draws)))
