"""One round's tree of guesses from all the drafters, grown best-first as in SpecExec (arXiv 2406.02532)."""

import heapq
from collections.abc import Collection, Iterator, Sequence
from itertools import count
from typing import NamedTuple

from draftline.decoding.job import Job
from draftline.decoding.proposal import Proposal
from draftline.drafting.calibration import Calibration, Option
from draftline.drafting.drafters.drafter import Drafter, Guess, Node
from draftline.drafting.planner_state import PlannerState
from draftline.drafting.policies import Policy
from draftline.drafting.round import Round

_SUREST = 0.99
"""The highest chance that a guess is given, because even a long copy ends somewhere."""


class Branch(NamedTuple):
    tree: "Tree"
    node: Node
    chance: float
    """The chance that the main model picks every token from the root to this node."""


class Tree:
    """One request's tree of guesses. It may have up to `most` nodes below its root.

    `models` names the model drafters that may read its nodes.
    """

    def __init__(
        self,
        job: Job,
        policy: Policy,
        state: PlannerState,
        models: Collection[str],
        *,
        most: int,
        can_branch: bool,
    ) -> None:
        self.job, self.policy, self.models, self.most, self.can_branch = job, policy, models, most, can_branch
        self.root = Node(job.history, len(job.history))
        self._last_position = len(job.history) + job.depth
        self._state = state
        self._guessers = [one for one in policy.drafters if not (models and one.name in policy.reserves)]
        self.learners = [one for one in self._guessers if one.learns]
        self.guesses: dict[Node, dict[str, list[Guess]]] = {}
        self._options: dict[Node, list[Option]] = {}
        self._children: dict[tuple[Node, int], Node] = {}

    @property
    def trunk(self) -> Branch:
        """The root is sure to be reached. Its chance is what discounts every guess below it."""
        return Branch(self, self.root, self._state.trust)

    def calibration_at(self, node: Node) -> Calibration:
        was_read = any(drafter.has_read(node) for drafter in self.policy.models.values())
        return self._state.read if was_read else self._state.unread

    def child(self, node: Node, rank: int) -> Node:
        key = node, self._options[node][rank][1]
        if key not in self._children:
            self._children[key] = node.child(key[1])
        return self._children[key]

    def depth_below(self, node: Node) -> int:
        if node.parent and node.recent[-1] in self.job.end_tokens:
            return 0
        return self._last_position - node.position

    def options(self, node: Node) -> list[Option]:
        if node not in self._options:
            guesses = self.guesses[node] = {drafter.name: drafter.guess(node) for drafter in self._guessers}
            self._options[node] = self.calibration_at(node).options(guesses)
        return self._options[node]

    def unguessed(self, node: Node) -> float:
        """Returns the chance that the main model picks a token that no drafter has guessed at `node`."""
        return 1 - sum([share for share, _ in self.options(node)])

    def taken(self) -> Iterator[tuple[Node, int]]:
        """Yields the nodes that the job's text has since passed through, each with the token after it."""
        node: Node | None = self.root
        while node and node.position < len(self.job.history):
            yield node, (token := self.job.history[node.position])
            node = self._children.get((node, token))

    def asked_about(self) -> list[Node]:
        return list(self._options)

    def revise(self, node: Node, drafter: Drafter) -> None:
        """Recomputes the options of a node that already has some, after `drafter` changed its guesses."""
        self.guesses[node][drafter.name] = drafter.guess(node)
        self._options[node] = self.calibration_at(node).options(self.guesses[node])

    def as_proposal(self, nodes: Sequence[Node]) -> tuple[Proposal, list[Node]]:
        """Returns the proposal for `nodes` (given likeliest first), and the node behind each of its rows."""
        children: dict[Node | None, list[Node]] = {}
        for node in reversed(nodes):
            children.setdefault(node.parent, []).append(node)
        rows: dict[Node, int] = {}
        stack = [self.root]
        while stack:
            rows[node := stack.pop()] = len(rows)
            stack += children.get(node, ())
        below = [(node.parent, node.recent[-1]) for node in rows if node.parent]
        proposal = Proposal(
            tokens=[token for _, token in below],
            parents=[rows[parent] for parent, _ in below],
            sources=[self._source(parent, token) for parent, token in below],
        )
        return proposal, list(rows)

    def _source(self, parent: Node, token: int) -> str:
        """Returns the drafter that gets the credit for a token: the one that was most confident of it."""
        guesses = self.guesses[parent]
        return max((sure, name) for name in guesses for guess, sure in guesses[name] if guess == token)[1]


def likeliest_nodes(trees: Sequence[Tree], round_: Round) -> list[Branch]:
    """Returns the likeliest nodes of all the trees, best first, while they may be worth verifying."""
    found: list[Branch] = []
    sizes = dict.fromkeys(trees, 0)
    # A child is no likelier than its parent or an earlier sibling, so it waits until they are taken.
    waiting: list[tuple[float, int, Branch, int]] = []
    ties = count()

    def offer(parent: Branch, rank: int) -> None:
        tree, node, chance = parent
        if rank < len(options := tree.options(node)) and (rank or tree.depth_below(node)):
            heapq.heappush(waiting, (-chance * min(options[rank][0], _SUREST), next(ties), parent, rank))

    for tree in trees:
        offer(tree.trunk, 0)
    while waiting and -waiting[0][0] > round_.floor(len(found)):
        chance, _, parent, rank = heapq.heappop(waiting)
        if sizes[tree := parent.tree] < tree.most:
            sizes[tree] += 1
            found.append(Branch(tree, tree.child(parent.node, rank), -chance))
            if tree.can_branch:
                offer(parent, rank + 1)
            offer(found[-1], 0)
    return found
