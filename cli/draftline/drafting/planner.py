"""Decides what is drafted in each round, for all the requests that share its pass.

The objective is expected tokens a second:

    (one token for each request + the sum of the drafted nodes' chances)
    / (the model drafters' seconds + the main model's seconds at that width)

Each request's own token is sure and a drafted one is not. So the more requests a pass has, the more its
width is worth and the less they draft, until on a CPU they do not draft at all. round.py maximises the
objective for one round.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from draftline.decoding.job import Job
from draftline.decoding.model import MAX_WIDTH, Logits, Model
from draftline.decoding.proposal import Proposal
from draftline.decoding.proposer import Load
from draftline.drafting.calibration import Calibration, Outcome
from draftline.drafting.chains import fixed_chains, sampled_chains
from draftline.drafting.cost_model import GENTLE
from draftline.drafting.draft_passes import DraftPasses, Pick
from draftline.drafting.drafter_stats import DrafterStats
from draftline.drafting.drafters.drafter import SHORTLIST, Node, Source
from draftline.drafting.planner_state import PlannerState, SavedState
from draftline.drafting.policies import Policy, policy_for
from draftline.drafting.round import Round
from draftline.drafting.search import chances, deepen
from draftline.drafting.tree import Tree, likeliest_nodes
from draftline.errors import WITHOUT_DRAFT, RunError
from draftline.settings.schema import MAX_PARALLEL

_LONGEST_CHAIN = 32
_EXTRAPOLATION = 4
"""Drafts may make a pass this many times as wide as the widest that has been timed."""
_HOPELESS = 0.9
"""If a node would need this chance to be worth its time, no trees are grown."""

_EXPLORATION = 0.01
"""The share of the time that goes to trying what is believed to lose: no drafts, or a paused drafter."""
_FIRST_EXPLORATION, _LEAST_EXPLORATION = 0.15, 0.1

_FEWEST_REQUESTS, _SATURATION = 8, 1.05
"""More requests are admitted until a token costs at most this many times what it would in the widest pass."""


class Planner:
    """Implements `decoding.proposer.Proposer`. `slope` is assumed for costs that are not known.

    If a draft model fails, the planner goes on without it, and tells `note` why.
    """

    def __init__(
        self,
        main: Model,
        clock: Callable[[], float],
        slope: float = GENTLE,
        note: Callable[[str], None] = lambda text: None,
    ) -> None:
        self._main, self.clock, self.slope, self._note = main, clock, slope, note
        self.has_lost_draft = False
        self.sources: dict[str, Source] = {}
        self._policies: dict[Job, Policy] = {}
        self._rows: list[tuple[Tree, list[Node]] | None] = []
        """For each of the last proposals: its tree and the node behind each row, or None for no tree."""
        self._plain_width = 0
        """The last pass's width without its drafts, or 0 if none of its jobs had a planned policy."""
        self.start_from(SavedState())

    def start_from(self, known: SavedState) -> None:
        """Restarts learning from `known`. It must also be called after any change to `sources`."""
        self.known, self.state = known, PlannerState(known, self.sources, self.slope)
        for name, source in self.sources.items():
            self.state.drafters[name].reach = source.reach
        self._exploration = 0.0 if known.main_seconds else _FIRST_EXPLORATION
        """The time that may be lost on timing a pass without drafts, in units of such passes."""

    def forget(self) -> None:
        self.start_from(self.known)
        for source in self.sources.values():
            source.forget()

    def useful_requests(self) -> int:
        counts = np.arange(_FEWEST_REQUESTS, MAX_PARALLEL + 1)
        each = self.state.main.of_each(counts) / counts
        return int(counts[np.argmax(each <= _SATURATION * each.min())])

    def join(self, job: Job) -> None:
        with self._surviving_the_draft():
            self._start_policy(job)
        if job not in self._policies:
            self._start_policy(job)

    def leave(self, job: Job, *, store: bool) -> None:
        self.state.text.keep(job)
        with self._surviving_the_draft():
            for name in self._policies.pop(job).models:
                self.sources[name].leave(job, store=store)

    def read_prompts(self, lengths: Mapping[Job, int], batch_size: int) -> None:
        """Lets the model drafters read the prompts, unless the jobs are too many for drafting to pay.

        A drafter that skips a prompt can catch up later.
        """
        if lengths:
            with self._surviving_the_draft():
                self._read_prompts(lengths, batch_size)

    def propose(self, jobs: Sequence[Job], load: Load) -> list[Proposal]:
        with self._surviving_the_draft():
            return self._propose(jobs, load)
        return self._propose(jobs, load)

    @contextmanager
    def _surviving_the_draft(self) -> Iterator[None]:
        """Drops the model drafters if the block fails, and restarts every job's policy without them."""
        try:
            yield
        except RunError as error:
            if not self.sources:
                raise
            self._note(f"{WITHOUT_DRAFT} {error}")
            self.sources, self.has_lost_draft = {}, True
            self.start_from(self.known)
            for job in self._policies:
                self._start_policy(job)

    def _start_policy(self, job: Job) -> None:
        self._policies[job] = policy_for(job, self.sources, self.state.text.of(job))
        for drafter in self._policies[job].drafters:
            drafter.follow(job.history)

    def _read_prompts(self, lengths: Mapping[Job, int], batch_size: int) -> None:
        for name in self.sources:
            stats, load = self.state.drafters[name], Load(batch_size, batch_size, MAX_WIDTH, MAX_WIDTH)
            will_draft = batch_size == 1 or self._best_chain(stats, load, batch_size, _LONGEST_CHAIN, 0)[0]
            self._passes(name).read_prompts(
                {
                    job: length
                    for job, length in lengths.items()
                    if name in self._policies[job].models
                    and (will_draft or not self._policies[job].is_planned)
                }
            )

    def _propose(self, jobs: Sequence[Job], load: Load) -> list[Proposal]:
        self._plain_width = load.width if any(self._policies[job].is_planned for job in jobs) else 0
        for job in jobs:
            for drafter in self._policies[job].drafters:
                drafter.follow(job.history)
        proposals: dict[Job, Proposal] = {}
        for shape, draft in (("fixed chain", self._fixed_chains), ("planned chain", self._planned_chains)):
            if own := [job for job in jobs if self._policies[job].shape == shape]:
                proposals |= (chains := draft(own, load))
                added = sum(len(chain.tokens) for chain in chains.values())
                load = load._replace(width=load.width + added, room=load.room - added)
        grown = self._trees([job for job in jobs if self._policies[job].shape == "tree"], load)
        proposals |= {job: proposal for job, (proposal, _) in grown.items()}
        self._rows = [grown[job][1] if job in grown else None for job in jobs]
        return [proposals.get(job) or Proposal() for job in jobs]

    def observe(self, rows: Sequence[Logits], width: int, seconds: float, *, had_prompts: bool) -> None:
        began, main = self.clock(), self.state.main
        self._learn([(*grown, own) for grown, own in zip(self._rows, rows, strict=True) if grown])
        self._rows = []
        if had_prompts:  # Few of its rows were scored, so it says little about other passes.
            main.record_prompt(width, seconds)
        elif self._plain_width:
            main.record(width, seconds + self.clock() - began)
            allowance = _EXPLORATION * main.of(width) / main.of(self._plain_width)
            for stats in self.state.drafters.values():
                stats.allow(allowance)
            self._exploration += allowance / (4 if self._plain_width in main.timed else 1)
            if width <= self._plain_width:  # A pass without drafts has just been timed.
                self._exploration = 0.0

    def _passes(self, name: str) -> DraftPasses:
        return DraftPasses(self.sources[name], self.state.drafters[name], self._policies, self.clock)

    def _fixed_chains(self, jobs: Sequence[Job], load: Load) -> dict[Job, Proposal]:
        return fixed_chains({job: self._policies[job] for job in jobs}, map(self._passes, self.sources), load)

    def _planned_chains(self, jobs: Sequence[Job], load: Load) -> dict[Job, Proposal]:
        """Returns chains of the length that should be fastest, for jobs that use the rejection rule."""
        chains: dict[Job, Proposal] = {}
        plain_seconds = self.state.main.of(load.width)
        for name in self.sources:
            self._judge_last_chains(name, jobs)
            if not (own := [job for job in jobs if self._has_room(name, job)]):
                continue
            longest = max(job.settings.longest_draft for job in own)
            length, rate = self._chain_plan(name, own, load, longest)
            if not length:
                roots = {job: Node(job.history, len(job.history)) for job in own}
                self._passes(name).probe(roots, plain_seconds)
            elif not self._should_go_plain(rate * plain_seconds - load.tokens, rate):
                depths = {job: min(job.depth, job.settings.longest_draft, length) for job in own}
                chains |= sampled_chains(self._passes(name), depths)
                load = load._replace(room=load.room - sum(depths.values()))
        for job in jobs:
            self._policies[job].last_chain = len(job.history), chains.get(job, Proposal())
        return chains

    def _judge_last_chains(self, name: str, jobs: Sequence[Job]) -> None:
        """Records how many tokens of each job's last chain were accepted, up to the first rejection.

        Tokens after a rejection were drawn with noise that will be used again, so letting them affect a later
        chain's length would bias the distribution.
        """
        stats = self.state.drafters[name]
        for job in jobs:
            policy = self._policies[job]
            if name in policy.models and policy.last_chain:
                start, chain = policy.last_chain
                tested = zip(chain.draws.values(), job.history[start:], strict=False)
                stats.record_ranks([0 if draw.token == token else None for draw, token in tested])

    def _trees(self, jobs: Sequence[Job], load: Load) -> dict[Job, tuple[Proposal, tuple[Tree, list[Node]]]]:
        """Returns, for each job, its proposal, and its tree with the node behind each row."""
        if not jobs:
            return {}
        model, state = self._main, self.state
        trees = [
            Tree(
                job,
                self._policies[job],
                state,
                # Every node takes a cell of the request's context.
                most=min(job.settings.longest_draft, model.context_size - len(job.history)),
                can_branch=model.can_branch,
            )
            for job in jobs
        ]
        load = load._replace(room=min(load.room, load.leaves) if model.can_branch else load.room)
        round_ = self._round(trees, load)
        if len(jobs) > 1 and min(round_.floors(), default=1) > _HOPELESS:
            return {}
        in_use = self._choose_drafters(trees, load, round_)
        branches = [] if in_use else likeliest_nodes(trees, round_.floors())
        for name in in_use:
            branches = deepen(trees, round_, self._passes(name))
        plan = round_.plan(chances(branches))
        chosen = [] if self._should_go_plain(round_.lead(plan), round_.rate) else branches[: plan.size]
        grown = {}
        for tree in trees:
            nodes = [node for owner, node, _ in chosen if owner is tree]
            proposal, rows = tree.as_proposal(nodes if len(nodes) >= tree.job.settings.draft_min else [])
            grown[tree.job] = proposal, (tree, rows)
        return grown

    def _choose_drafters(self, trees: Sequence[Tree], load: Load, round_: Round) -> list[str]:
        """Returns the model drafters that should pay in this round, and probes the others if that is due.

        It also raises the round's rate to what a chain from each drafter would reach.
        """
        chosen = []
        for name in self.sources:
            if not (own := [tree for tree in trees if tree.job.depth and self._has_room(name, tree.job)]):
                continue
            longest = max(tree.most for tree in own)
            length, rate = self._chain_plan(name, [tree.job for tree in own], load, longest)
            round_.rate = max(round_.rate, rate)
            if length:
                chosen.append(name)
            else:
                self._probe_and_calibrate(name, own, load)
        return chosen

    def _probe_and_calibrate(self, name: str, trees: Sequence[Tree], load: Load) -> None:
        roots, calibration = {tree.job: tree.root for tree in trees}, self.state.read
        outcomes: list[Outcome] = []
        for job, node, pick in self._passes(name).probe(roots, self.state.main.of(load.width)):
            guesses = self._policies[job].models[name].guess(node)
            outcomes.append((calibration.options({name: guesses}), pick))
        calibration.learn(outcomes)

    def _has_room(self, name: str, job: Job) -> bool:
        """Returns whether the job uses this model drafter, and the drafter can read another node for it."""
        drafter = self._policies[job].models.get(name)
        return drafter is not None and drafter.room > 0

    def _chain_plan(self, name: str, jobs: Sequence[Job], load: Load, longest: int) -> tuple[int, float]:
        """Like `_best_chain`, but the length is 0 while the drafter is paused."""
        stats = self.state.drafters[name]
        return self._best_chain(stats, load, len(jobs), 0 if stats.is_paused else longest, _fewest(jobs))

    def _round(self, trees: Sequence[Tree], load: Load) -> Round:
        main, fewest = self.state.main, _fewest([tree.job for tree in trees])
        most = min(sum(tree.most for tree in trees), load.room, self._most_added(fewest))
        widths = load.width + np.arange(most + 1)
        extra = np.maximum(main.cheapest_extra()[np.minimum(widths[:-1], MAX_WIDTH - 1)], 0)
        seconds = main.of_each(widths)
        seconds[1:fewest] = np.inf
        return Round(load.tokens, seconds, extra, rate=load.tokens / seconds[0])

    def _best_chain(
        self, stats: DrafterStats, load: Load, jobs: int, longest: int, fewest: int
    ) -> tuple[int, float]:
        """Returns the best chain length for `jobs` jobs, and its tokens a second.

        The formula is that of Leviathan et al. (arXiv 2211.17192).
        """
        longest = min(longest, min(load.room, self._most_added(fewest)) // jobs, max(_LONGEST_CHAIN, fewest))
        lengths = np.arange(longest + 1)
        seconds = stats.passes_for(lengths) * stats.costs.of(jobs) + self.state.main.of_each(
            load.width + jobs * lengths
        )
        rates = (load.tokens + jobs * ((stats.acceptance[0] ** lengths).cumsum() - 1)) / seconds
        rates[1:fewest] = 0
        return int(rates.argmax()), float(rates.max())

    def _most_added(self, fewest: int) -> int:
        return min(_EXTRAPOLATION * max(self.state.main.widest, 4, fewest), MAX_WIDTH) - 1

    def _should_go_plain(self, tokens_lost: float, rate: float) -> bool:
        """Returns whether to skip this round's drafts, to test if a plain pass is cheaper than it seems."""
        passes_lost = tokens_lost / (rate * self.state.main.of(self._plain_width))
        return self._exploration > max(passes_lost, _LEAST_EXPLORATION)

    def _learn(self, scored: Sequence[tuple[Tree, list[Node], Logits]]) -> None:
        """Learns from every scored row whether the guesses at its node were right."""
        picks: list[Pick] = []
        outcomes: dict[Calibration, list[Outcome]] = {}
        for tree, nodes, rows in scored:
            sampler, drafters = tree.job.sampler, tree.policy.drafters
            # The likeliest rows come first, and are learnt last so that their phrases prevail.
            for node, logits in zip(reversed(nodes), rows[::-1], strict=True):
                shortlist = sampler.shortlist(logits, node.recent, SHORTLIST, node.position)
                pick = sampler.draw(sampler.filtered(shortlist), node.position)
                picks.append((tree.job, node, pick))
                outcomes.setdefault(tree.calibration_at(node), []).append((tree.options(node), pick))
                for drafter in drafters:
                    drafter.learn(node, shortlist, by_main=True)
        for calibration, own in outcomes.items():
            calibration.learn(own)
        for name in self.sources:
            self._passes(name).judge(picks)


def _fewest(jobs: Sequence[Job]) -> int:
    return min(job.settings.draft_min for job in jobs)
