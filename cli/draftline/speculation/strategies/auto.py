"""A tree from every drafter, as large as the planner finds worth its time."""

from collections.abc import Callable, Container, Sequence
from dataclasses import replace

from draftline.speculation.draft import Draft, Strategy
from draftline.speculation.drafters.drafter import SHORTLIST, Drafter, Node
from draftline.speculation.drafters.model import DraftModel
from draftline.speculation.model import CachedModel, Logits
from draftline.speculation.planning.calibration import Calibration
from draftline.speculation.planning.experience import Experience
from draftline.speculation.planning.planner import Limits
from draftline.speculation.planning.reader import Reader
from draftline.speculation.planning.round import Round
from draftline.speculation.planning.tree import Branch, Tree
from draftline.speculation.sampling import Sampler


class Auto(Strategy):
    def __init__(
        self,
        main: CachedModel,
        drafters: Sequence[Drafter],
        experience: Experience,
        sampler: Sampler,
        end_tokens: Container[int],
        limits: Limits,
        clock: Callable[[], float],
    ) -> None:
        self._main, self._drafters, self._sampler = main, drafters, sampler
        self._end_tokens, self._limits, self._clock = end_tokens, limits, clock
        self._experience, self._planner = experience, experience.planner
        model = next((drafter for drafter in drafters if isinstance(drafter, DraftModel)), None)
        self._reader = model and Reader(model, self._planner, clock, drafters)
        self._proposed: tuple[Tree, list[Node]] | None = None

    def read(self, prompt: Sequence[int]) -> None:
        if self._reader:
            self._reader.read_prompt(prompt)
        for drafter in self._drafters:
            drafter.follow(prompt)

    def propose(self, history: Sequence[int], depth: int) -> Draft:
        for drafter in self._drafters:
            drafter.follow(history)
        tree = Tree(
            history,
            depth,
            self._end_tokens,
            self._drafters,
            self._calibration_at,
            can_branch=self._main.can_branch,
        )
        # Every node takes a cell of the context.
        limits = replace(self._limits, most=min(self._limits.most, self._main.context_size - len(history)))
        reader = self._reader if self._reader and self._reader.model.room > 0 and depth else None
        length, rate = self._planner.best_chain(limits if reader else Limits(0))
        missed = len(history) - 1 - self._main.rewind(history[:-1])
        sums = self._planner.round(limits, missed, rate)

        if reader and not length and (picks := reader.probe(history, tree.root)):
            read, model = self._experience.read, reader.model
            read.learn([(read.options({model.name: model.guess(node)}), pick) for node, pick in picks])
        branches = self._deepened(tree, sums, reader) if reader and length else tree.best(sums.floors())
        plan = sums.plan(_chances(branches))
        size = 1 if self._planner.should_time_plain(sums.lead(plan), sums.rate) else plan.size
        draft, nodes = tree.as_draft(branches[:size])
        self._proposed = tree, nodes
        return draft

    def observe(self, rows: Logits, width: int, seconds: float) -> None:
        if self._proposed is None:
            self._planner.main.record_prompt(width, seconds)
            return
        began = self._clock()
        (tree, nodes), sampler = self._proposed, self._sampler
        picks = []
        # The likeliest rows come first, and are learnt last so that their phrases prevail.
        for node, logits in zip(reversed(nodes), rows[::-1], strict=True):
            scored = sampler.shortlist(logits, node.recent, SHORTLIST, node.position)
            picks.append((node, sampler.draw(sampler.filtered(scored), node.position)))
            for drafter in self._drafters:
                drafter.learn(node, scored, by_main=True)
        for calibration in (self._experience.read, self._experience.unread):
            own = [(node, pick) for node, pick in picks if self._calibration_at(node) is calibration]
            calibration.learn([(tree.options(node), pick) for node, pick in own])
        if self._reader:
            self._reader.judge(picks)
        self._planner.record_pass(width, seconds + self._clock() - began)

    def finish(self, history: Sequence[int]) -> None:
        if self._reader:
            self._reader.model.follow(history)
            self._reader.model.settle()

    def _calibration_at(self, node: Node) -> Calibration:
        was_read = self._reader and self._reader.model.has_read(node)
        return self._experience.read if was_read else self._experience.unread

    def _deepened(self, tree: Tree, sums: Round, reader: Reader) -> list[Branch]:
        """The best nodes, after as many passes of the draft model as pay."""
        model, branches = reader.model, tree.best(sums.floors())
        before, missed = sums.plan(_chances(branches)), max(model.settle() - 1, 0)
        while True:
            readable = model.readable(node for node, _ in branches if tree.depth_below(node))
            unread = [one for one in branches if one.node in readable]
            unknown = [chance * tree.unguessed(node) for node, chance in unread[: model.room]]
            nodes = [node for node, _ in unread[: sums.worth_reading(_chances(branches), unknown, missed)]]
            if not nodes:
                break
            seconds = reader.read(nodes)
            # Catching up serves later rounds too.
            sums.spent += min(seconds, self._planner.draft.of(len(nodes) + 1))
            for node in nodes:
                tree.revise(node, model)
            branches, missed = tree.best(sums.floors()), 0
        if sums.spent:
            after = sums.plan(_chances(branches))
            self._planner.record_drafting(
                after.tokens - before.tokens, after.seconds - before.seconds + sums.spent
            )
        return branches


def _chances(branches: Sequence[Branch]) -> list[float]:
    return [chance for _, chance in branches]
