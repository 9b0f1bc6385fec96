"""Runs one model drafter's passes for all the requests. Every pass is timed, and every guess is judged."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from draftline.decoding.job import Job
from draftline.decoding.model import Logits
from draftline.decoding.sampler import PENALTY_WINDOW
from draftline.drafting.drafter_stats import DrafterStats
from draftline.drafting.drafters.drafter import Ask, Node, Source
from draftline.drafting.policies import Policy

Pick = tuple[Job, Node, int]
"""A job, a node, and the token that the main model picked there."""


@dataclass(frozen=True)
class DraftPasses:
    source: Source
    stats: DrafterStats
    policies: Mapping[Job, Policy]
    clock: Callable[[], float]

    def read_prompts(self, lengths: Mapping[Job, int]) -> None:
        began = self.clock()
        if self.source.read_prompts(lengths):
            self.stats.costs.record_prompt(self.source.width, self.clock() - began)

    def score(self, asks: Sequence[Ask], use: Callable[[Job, Logits], None]) -> float:
        """Runs one pass and calls `use` with each job's rows.

        Returns the estimated seconds of both, and not the measured ones, so that a stall does not count.
        """
        began = self.clock()
        scored = self.source.score(asks)
        for job, rows in scored.items():
            use(job, rows)
        if not (scored and self.source.width):
            return 0.0
        self.stats.costs.record(self.source.width, self.clock() - began)
        return self.stats.costs.of(self.source.width)

    def read(self, nodes: Mapping[Job, Sequence[Node]], earlier: Sequence[Node] = ()) -> float:
        """Scores the nodes, so that the drafter has guesses at them. Returns the seconds, as `score` does.

        The other drafters learn from these rows too.
        """

        def digest(job: Job, rows: Logits) -> None:
            policy = self.policies[job]
            for node, logits in zip([*earlier, *nodes[job]], rows, strict=True):
                scored = policy.models[self.source.name].digest(node, logits)
                for drafter in policy.drafters:
                    drafter.learn(node, scored, by_main=False)

        return self.score([Ask(job, own, len(earlier)) for job, own in nodes.items()], digest)

    def probe(self, roots: Mapping[Job, Node], plain_seconds: float) -> list[Pick]:
        """Tests an unused drafter on one job's latest tokens, if a test is due. Returns the picks tested."""
        missed = {job: self.policies[job].models[self.source.name].settle() for job in roots}
        job = min(missed, key=missed.__getitem__)
        if not self.stats.should_probe(missed[job], plain_seconds):
            return []
        history = job.history
        start = max(len(history) - min(missed[job] - 1, self.source.most_probed), job.prompt_length)
        picks = [
            (job, Node(history[max(at - PENALTY_WINDOW, 0) : at], at), history[at])
            for at in range(start, len(history))
        ]
        self.read({job: [roots[job]]}, [node for _, node, _ in picks])
        self.stats.record_probe()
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
