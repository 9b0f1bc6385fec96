"""Runs one model drafter's passes for all the requests. Every pass is timed, and every guess is judged."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

from draftline.decoding.job import Job
from draftline.decoding.model import Logits
from draftline.decoding.sampler import PENALTY_WINDOW
from draftline.drafting.cost_model import CostModel
from draftline.drafting.drafter_stats import DrafterStats
from draftline.drafting.drafters.drafter import Ask, Node, Source
from draftline.drafting.policies import Policy

Pick = tuple[Job, Node, int]
"""A job, a node, and the token that the main model picked there."""

Later = Callable[[Callable[[], None]], None]
"""Does a chore at once, or while a GPU runs the main model's next pass."""

_STAKE, _OF_PROMPT, _OF_GAIN = 1.0, 0.01, 0.1
"""What a drafter may spend on reading earlier text, which is lost if the answer ends at once.

That is a plain pass, a share of what the main model spent on the prompt, and a share of the time that
drafts have saved since.
"""


@dataclass(frozen=True)
class DraftPasses:
    source: Source
    stats: DrafterStats
    main: CostModel
    policies: Mapping[Job, Policy]
    clock: Callable[[], float]
    later: Later

    def _affordable(self, job: Job) -> int:
        """Returns how many of the job's earlier tokens the drafter may read."""
        tally, unit = job.tally, self.main.plain_seconds
        written = len(job.history) - job.prompt_length - 1
        saved = written - (tally.last_token - tally.first_token) / unit if unit else 0
        allowed = _STAKE + _OF_PROMPT * self.main.of(tally.read) + _OF_GAIN * max(saved, 0)
        return self.stats.costs.widest_within(allowed)

    def score(self, asks: Sequence[Ask], use: Callable[[Job, Logits], None]) -> float:
        """Runs one pass and calls `use` with each job's rows.

        Returns the estimated cost of both, and not the measured one, so that a stall does not count.
        """
        for job, nodes, earlier in asks:
            if (policy := self.policies[job]).is_planned and not (earlier or nodes[0].parent):
                policy.models[self.source.name].read_at_most(self._affordable(job))
        began = self.clock()
        scored = self.source.score(asks)
        for job, rows in scored.items():
            use(job, rows)
        if not (scored and self.source.width):
            return 0.0
        if (unit := self.main.plain_seconds) and not self.source.was_cold:
            self.later(partial(self.stats.costs.record, self.source.width, (self.clock() - began) / unit))
        return self.stats.costs.of(self.source.width)

    def read(self, nodes: Mapping[Job, Sequence[Node]], earlier: Sequence[Node] = ()) -> float:
        """Scores the nodes, so that the drafter has guesses at them. Returns the cost, as `score` does.

        The other drafters learn from these rows too.
        """

        def digest(job: Job, rows: Logits) -> None:
            policy = self.policies[job]
            for node, logits in zip([*earlier, *nodes[job]], rows, strict=True):
                scored = policy.models[self.source.name].digest(node, logits)
                for drafter in policy.lookups:
                    if drafter.name not in policy.reserves:
                        drafter.learn(node, scored, by_main=False)

        return self.score([Ask(job, own, len(earlier)) for job, own in nodes.items()], digest)

    def probe(self, jobs: Sequence[Job]) -> list[Pick]:
        """Tests an unused drafter on one job's latest tokens, if a test is due. Returns the picks tested."""
        if not self.stats.should_probe(1):
            return []
        drafters = {job: self.policies[job].models[self.source.name] for job in jobs}
        job = min(drafters, key=lambda job: drafters[job].fewest_unread())
        if not self.stats.should_probe(drafters[job].fewest_unread()):
            return []
        history, began = job.history, self.clock()
        unread = drafters[job].read_at_most(self.stats.longest_probe)
        start = max(len(history) - min(unread - 1, self.source.most_probed), job.prompt_length)
        picks = [
            (job, Node(history[max(at - PENALTY_WINDOW, 0) : at], at), history[at])
            for at in range(start, len(history))
        ]
        self.read({job: [Node(history, len(history))]}, [node for _, node, _ in picks])
        self.stats.record_probe((self.clock() - began) / (self.main.plain_seconds or math.inf))
        self.judge(picks)
        return picks

    def judge(self, picks: Iterable[Pick]) -> None:
        """Records where each pick ranked among the drafter's guesses, at the nodes that it has read."""
        ranks = []
        for job, node, pick in picks:
            drafter = self.policies[job].models.get(self.source.name)
            if drafter and drafter.has_read(node):
                ranks.append(
                    next((at for at, guess in enumerate(drafter.guess(node)) if guess[0] == pick), None)
                )
        self.stats.record_ranks(ranks)
