"""Decides what is drafted in each round, for all the requests that share its pass.

The objective is expected tokens a second:

    (one token for each request + the sum of the drafted nodes' chances)
    / (the model drafters' seconds + the main model's seconds at that width)

Each request's own token is sure and a drafted one is not. So the more requests a pass has, the more its
width is worth and the less they draft, until on a CPU they do not draft at all. round.py maximises the
objective for one round.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import numpy as np

from draftline.decoding.job import Job
from draftline.decoding.model import MAX_WIDTH, Model, Rows
from draftline.decoding.proposal import Proposal
from draftline.decoding.proposer import Load
from draftline.drafting.calibration import Calibration, Outcome
from draftline.drafting.chains import fixed_chains, sampled_chains
from draftline.drafting.cost_model import GENTLE, CostModel
from draftline.drafting.draft_passes import DraftPasses, Later, Pick
from draftline.drafting.drafters.draft_model import DraftModel
from draftline.drafting.drafters.drafter import SHORTLIST, Node, Source
from draftline.drafting.planner_state import PlannerState, Priors
from draftline.drafting.policies import Policy, policy_for
from draftline.drafting.round import Round
from draftline.drafting.search import chances, deepen
from draftline.drafting.tree import Tree, likeliest_nodes
from draftline.errors import WITHOUT_DRAFT, RunError
from draftline.settings.schema import MAX_PARALLEL

_LONGEST_CHAIN = 32
_EXTRAPOLATION = 4
"""Drafts may make a pass this many times as wide as the widest that has been timed."""
_NODE_SECONDS = 4e-5
"""About what a node costs outside the pass, to grow, place and drop. It limits the trees of a fast GPU."""
_HOPELESS = 0.9
"""If a node would need this chance to be worth its time, no trees are grown."""

_EXPLORATION = 0.01
"""The share of the time that goes to trying what is believed to lose: no drafts, or a paused drafter."""
_FIRST_EXPLORATION, _LEAST_EXPLORATION = 0.15, 0.1

_HORIZON = 16
"""A draft model starts only if this many tokens of the answer would repay its reading."""

_FEWEST_REQUESTS, _SATURATION = 8, 1.05
"""More requests are admitted until a token costs at most this many times what it would in the widest pass."""

# Why a draft model was left unused, besides its cost.
_CROWDED = "other requests filled the passes"
_NO_ROOM = "its context was full"
_TOO_SHORT = "the answer had too few tokens left to repay reading the prompt"


class Planner:
    """Implements `decoding.proposer.Proposer`. `slope` is assumed for costs that are not known.

    If a draft model fails, the planner goes on without it, and tells `note` why. It learns in `later`.
    """

    def __init__(
        self,
        main: Model,
        clock: Callable[[], float],
        slope: float = GENTLE,
        note: Callable[[str], None] = lambda text: None,
        later: Later = lambda chore: chore(),
    ) -> None:
        self._main, self.clock, self.slope, self._note = main, clock, slope, note
        self._later = later
        self.sources: dict[str, Source] = {}
        self.draft_failure = ""
        """Why the draft model was dropped, if it was."""
        self._policies: dict[Job, Policy] = {}
        self._trees: dict[Job, Tree] = {}
        """Each job's last tree, until what the job picked from it has been learnt."""
        self._rows: list[tuple[Tree, list[Node]] | None] = []
        """For each of the last proposals: its tree and the node behind each row, or None for no tree."""
        self._plain_width = 0
        """The last pass's width without its drafts, or 0 if none of its jobs had a planned policy."""
        self.start_from(Priors())

    def start_from(self, priors: Priors) -> None:
        """Restarts learning. It must also be called after any change to `sources`."""
        self.priors, self.state = priors, PlannerState(priors, self.sources, self.slope)
        self._trees.clear()
        for name, source in self.sources.items():
            self.state.drafters[name].reach = source.reach
        self._start_timing()

    def _start_timing(self) -> None:
        self.state.main = CostModel(self.slope, self.priors.main_shape)
        for stats in self.state.drafters.values():
            stats.start_again()
        self._was_unused = False
        """Whether a model drafter has since been judged not to pay."""
        self._exploration = 0.0 if self.priors.main_shape else _FIRST_EXPLORATION
        """The time that may be lost on timing a pass without drafts, in units of such passes."""

    def forget(self) -> None:
        self.start_from(self.priors)
        for source in self.sources.values():
            source.forget()

    def useful_requests(self) -> int:
        each = {n: self.state.main.of(n) / n for n in range(_FEWEST_REQUESTS, MAX_PARALLEL + 1)}
        enough = _SATURATION * min(each.values())
        return next(count for count, cost in each.items() if cost <= enough)

    def join(self, job: Job) -> None:
        # What is not tried is not timed again, so timings that may be wrong do not outlast a run of requests.
        costs = [self.state.main, *(stats.costs for stats in self.state.drafters.values())]
        if not self._policies and (self._was_unused or any(one.was_surprised for one in costs)):
            self._start_timing()
        with self._surviving_the_draft():
            self._start_policy(job)
        if job not in self._policies:
            self._start_policy(job)

    def leave(self, job: Job, *, store: bool) -> None:
        self.state.text.keep(job)
        self._trees.pop(job, None)
        with self._surviving_the_draft():
            for name in self._policies.pop(job).models:
                self.sources[name].leave(job, store=store)

    def read_prompts(self, lengths: Mapping[Job, int], batch_size: int) -> None:
        """Lets a model drafter read the prompts now, if it is sure to be used or cannot start late."""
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
            self.sources, self.draft_failure = {}, str(error)
            self.start_from(self.priors)
            for job in self._policies:
                self._start_policy(job)

    def _start_policy(self, job: Job) -> None:
        self._policies[job] = policy_for(job, self.sources, self.state.text.of(job))
        job.tally.has_draft, job.tally.draft_failure = bool(self._policies[job].models), self.draft_failure
        for drafter in self._policies[job].drafters:
            drafter.follow(job.history)

    def _read_prompts(self, lengths: Mapping[Job, int], batch_size: int) -> None:
        load = Load(batch_size, batch_size, MAX_WIDTH, MAX_WIDTH)
        for name, source in self.sources.items():
            is_due = not source.can_start_late and self._best_chain(name, load, batch_size, _LONGEST_CHAIN)[0]
            source.read_prompts(
                {
                    job: length
                    for job, length in lengths.items()
                    if name in self._policies[job].models and (is_due or not self._policies[job].is_planned)
                }
            )

    def _propose(self, jobs: Sequence[Job], load: Load) -> list[Proposal]:
        self._plain_width = load.width if any(self._policies[job].is_planned for job in jobs) else 0
        self._learn([self._trees.pop(job) for job in jobs if job in self._trees])
        for job in jobs:
            for drafter in self._policies[job].drafters:
                drafter.follow(job.history)
        proposals: dict[Job, Proposal] = {}
        for shape, draft in (("fixed chain", self._fixed_chains), ("planned chain", self._planned_chains)):
            if own := [job for job in jobs if self._policies[job].shape == shape]:
                proposals |= (chains := draft(own, load))
                added = sum(len(chain.tokens) for chain in chains.values())
                load = load._replace(width=load.width + added, room=load.room - added)
        grown = self._grow([job for job in jobs if self._policies[job].shape == "tree"], load)
        proposals |= {job: proposal for job, (proposal, _) in grown.items()}
        self._rows = [grown[job][1] if job in grown else None for job in jobs]
        return [proposals.get(job) or Proposal() for job in jobs]

    def observe(self, rows: Sequence[Rows], width: int, seconds: float, *, had_prompts: bool) -> None:
        began, main = self.clock(), self.state.main
        for grown, own in zip(self._rows, rows, strict=True):
            if grown and grown[0].learners:
                _teach(*grown, own)
        self._rows, restarts = [], main.restarts
        if self._main.was_cold or (had_prompts and self.priors.on_gpu):
            return
        if had_prompts:  # Few of its rows were scored, so it says little about other passes.
            main.record_prompt(width, seconds)
        elif self._plain_width:
            main.record(width, seconds + self.clock() - began)
            allowance = _EXPLORATION * main.of(width) / main.of(self._plain_width)
            for stats in self.state.drafters.values():
                if main.restarts > restarts:  # Whatever slowed the main model has misled the drafter too.
                    stats.start_again()
                stats.allow(allowance)
            self._exploration += allowance / (4 if self._plain_width in main.timed else 1)
            if width <= self._plain_width:  # A pass without drafts has just been timed.
                self._exploration = 0.0

    def _passes(self, name: str) -> DraftPasses:
        source, stats = self.sources[name], self.state.drafters[name]
        return DraftPasses(source, stats, self.state.main, self._policies, self.clock, self._later)

    def _fixed_chains(self, jobs: Sequence[Job], load: Load) -> dict[Job, Proposal]:
        return fixed_chains({job: self._policies[job] for job in jobs}, map(self._passes, self.sources), load)

    def _planned_chains(self, jobs: Sequence[Job], load: Load) -> dict[Job, Proposal]:
        """Returns chains of the length that should be fastest, for jobs that use the rejection rule."""
        chains: dict[Job, Proposal] = {}
        for name in self.sources:
            self._judge_last_chains(name, jobs)
            own, length, rate = self._choose_jobs(name, jobs, load)
            if own and not self._should_go_plain(rate * self.state.main.of(load.width) - load.tokens, rate):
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
                ranks = [0 if draw.token == token else None for draw, token in tested]
                stats.record_ranks(ranks)
                self.state.seen += len(ranks)

    def _grow(self, jobs: Sequence[Job], load: Load) -> dict[Job, tuple[Proposal, tuple[Tree, list[Node]]]]:
        """Returns, for each job, its proposal, and its tree with the node behind each row."""
        if not jobs:
            return {}
        model = self._main
        load = load._replace(room=min(load.room, load.leaves) if model.can_branch else load.room)
        round_ = self._round(jobs, load)
        if len(jobs) > 1 and (not model.longest_shared_draft or round_.least_floor() > _HOPELESS):
            for job in jobs:
                self._note_unused(job, _CROWDED)
            return {}
        users: dict[str, list[Job]] = {}
        for name in self.sources:
            users[name], _, rate = self._choose_jobs(name, jobs, load)
            round_.rate = max(round_.rate, rate)
        trees = [
            Tree(
                job,
                self._policies[job],
                self.state,
                [name for name, own in users.items() if job in own],
                most=min(self._most_nodes(job), model.longest_shared_draft if len(jobs) > 1 else MAX_WIDTH),
                can_branch=model.can_branch,
            )
            for job in jobs
        ]
        branches = [] if any(users.values()) else likeliest_nodes(trees, round_)
        for name in filter(users.get, users):
            branches = deepen(trees, round_, self._passes(name))
        plan = round_.plan(chances(branches))
        chosen = [] if self._should_go_plain(round_.lead(plan), round_.rate) else branches[: plan.size]
        grown = {}
        for tree in trees:
            nodes = [node for owner, node, _ in chosen if owner is tree]
            proposal, rows = tree.as_proposal(nodes if len(nodes) >= tree.job.settings.draft_min else [])
            grown[tree.job], self._trees[tree.job] = (proposal, (tree, rows)), tree
        return grown

    def _choose_jobs(self, name: str, jobs: Sequence[Job], load: Load) -> tuple[list[Job], int, float]:
        """Returns the jobs that a model drafter is to draft for, the best chain length, and its rate.

        If it would not pay, there are none, and it is probed when that is due.
        """
        stats, able = self.state.drafters[name], []
        for job in jobs:
            if job.depth and (drafter := self._policies[job].models.get(name)):
                if drafter.room > 0:
                    able.append(job)
                else:
                    self._note_unused(job, _NO_ROOM, name)
        if not able:
            return [], 0, 0.0
        length, rate = self._best_chain(
            name, load, len(able), max(map(self._most_nodes, able)), _fewest(able)
        )
        saved_each, chosen = self.state.main.of(load.width) - load.tokens / rate, []
        for job in able:
            unread = self._policies[job].models[name].fewest_unread() if length else 0
            repaid_after = (
                (stats.costs.of(unread) - stats.costs.of(2)) / saved_each
                if length and saved_each > 0
                else math.inf
            )
            if repaid_after <= min(job.depth, _HORIZON):
                chosen.append(job)
            elif repaid_after <= _HORIZON:
                self._note_unused(job, job.tally.why_undrafted or _TOO_SHORT, name)
            elif load.tokens > 1 and not stats.is_paused:
                self._note_unused(job, _CROWDED, name)
            else:
                self._was_unused = True
                self._note_unused(job, stats.figures(self.state.main), name)
        if not chosen:
            self._probe(name, able)
        return chosen, length, rate if chosen else 0.0

    def _note_unused(self, job: Job, why: str, name: str = DraftModel.name) -> None:
        if name == DraftModel.name and name in self._policies[job].models:
            job.tally.undrafted, job.tally.why_undrafted = job.tally.undrafted + 1, why

    def _probe(self, name: str, jobs: Sequence[Job]) -> None:
        if picks := self._passes(name).probe(jobs):
            drafter = self._policies[picks[0][0]].models[name]
            self.state.read.learn([({name: drafter.guess(at)}, pick) for _, at, pick in picks])

    def _most_nodes(self, job: Job) -> int:
        """Every node takes a cell of the request's context."""
        return min(job.settings.longest_draft, self._main.context_size - len(job.history))

    def _round(self, jobs: Sequence[Job], load: Load) -> Round:
        main, fewest = self.state.main, _fewest(jobs)
        most = min(sum(map(self._most_nodes, jobs)), load.room, self._most_added(fewest))
        costs = self._costs(load, 1, most, fewest)
        each = self._node_cost()
        extra = [cost + each for cost in main.cheapest_extra(load.width, most)]
        return Round(load.tokens, costs, extra, rate=load.tokens / costs[0])

    def _node_cost(self) -> float:
        return _NODE_SECONDS / (self.state.main.plain_seconds or math.inf)

    def _best_chain(
        self, name: str, load: Load, jobs: int, longest: int, fewest: int = 0
    ) -> tuple[int, float]:
        """Returns the best chain length for `jobs` jobs, and its rate. It is 0 if the drafter is paused."""
        stats = self.state.drafters[name]
        longest = min(longest, min(load.room, self._most_added(fewest)) // jobs, max(_LONGEST_CHAIN, fewest))
        costs = self._costs(load, jobs, 0 if stats.is_paused else longest, fewest)
        return stats.best_chain(costs, self.state.trust, load.tokens, jobs)

    def _costs(self, load: Load, jobs: int, longest: int, fewest: int) -> list[float]:
        """Returns the main model's cost if each job adds 0 to `longest` tokens. Too few are ruled out."""
        costs = self.state.main.of_each(range(load.width, load.width + jobs * max(longest, 0) + 1, jobs))
        each = jobs * self._node_cost()
        costs = [cost + length * each for length, cost in enumerate(costs)]
        costs[1:fewest] = [math.inf] * len(costs[1:fewest])
        return costs

    def _most_added(self, fewest: int) -> int:
        return min(_EXTRAPOLATION * max(self.state.main.widest, 4, fewest), MAX_WIDTH) - 1

    def _should_go_plain(self, tokens_lost: float, rate: float) -> bool:
        """Returns whether to skip this round's drafts, to test if a plain pass is cheaper than it seems."""
        passes_lost = tokens_lost / (rate * self.state.main.of(self._plain_width))
        return self._exploration > max(passes_lost, _LEAST_EXPLORATION)

    def _learn(self, trees: Sequence[Tree]) -> None:
        """Learns from the tokens that the jobs have picked whether the guesses at them were right."""
        picks: list[Pick] = []
        outcomes: dict[Calibration, list[Outcome]] = {}
        for tree in trees:
            for node, pick in tree.taken():
                picks.append((tree.job, node, pick))
                outcomes.setdefault(tree.calibration_at(node), []).append((tree.guesses[node], pick))
        self.state.seen += len(picks)
        for calibration, own in outcomes.items():
            self._later(partial(calibration.learn, own))
        for name in self.sources:
            self._passes(name).judge(picks)


def _teach(tree: Tree, nodes: Sequence[Node], rows: Rows) -> None:
    # The likeliest rows come first, and are learnt last so that their phrases prevail.
    for node, logits in zip(reversed(nodes), np.asarray(rows)[::-1], strict=True):
        shortlist = tree.job.sampler.shortlist(logits, node.recent, SHORTLIST, node.position)
        for drafter in tree.learners:
            drafter.learn(node, shortlist, by_main=True)


def _fewest(jobs: Sequence[Job]) -> int:
    return min(job.settings.draft_min for job in jobs)
