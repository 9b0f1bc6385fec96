"""One round's tree of guesses from all the drafters, grown best-first as in SpecExec (arXiv 2406.02532)."""

import heapq
from collections import Counter
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

from draftline.decoding.job import Job
from draftline.decoding.proposal import Proposal
from draftline.drafting.calibration import Calibration, Option
from draftline.drafting.drafters.drafter import Drafter, Guess, Node
from draftline.drafting.planner_state import PlannerState
from draftline.drafting.policies import Policy

_SUREST = 0.99
"""The highest chance that a guess is given, because even a long copy ends somewhere."""


class Branch(NamedTuple):
    tree: "Tree"
    node: Node
    chance: float
    """The chance that the main model picks every token from the root to this node."""


class Tree:
    """One request's tree of guesses. It may have up to `most` nodes below its root."""

    def __init__(self, job: Job, policy: Policy, state: PlannerState, *, most: int, can_branch: bool) -> None:
        self.job, self.policy, self.most, self.can_branch = job, policy, most, can_branch
        self.root = Node(job.history, len(job.history))
        self._last_position = len(job.history) + job.depth
        self._state = state
        is_drafting = any(not state.drafters[name].is_paused for name in policy.models)
        self._guessers = [one for one in policy.drafters if not (is_drafting and one.name in policy.reserves)]
        self._guesses: dict[Node, dict[str, list[Guess]]] = {}
        self._options: dict[Node, list[Option]] = {}
        self._children: dict[tuple[Node, int], Node] = {}

    def calibration_at(self, node: Node) -> Calibration:
        was_read = any(drafter.has_read(node) for drafter in self.policy.models.values())
        return self._state.read if was_read else self._state.unread

    def child(self, node: Node, rank: int) -> Node:
        key = node, self._options[node][rank].token
        if key not in self._children:
            self._children[key] = node.child(key[1])
        return self._children[key]

    def depth_below(self, node: Node) -> int:
        if node.parent and node.recent[-1] in self.job.end_tokens:
            return 0
        return self._last_position - node.position

    def options(self, node: Node) -> list[Option]:
        if node not in self._options:
            guesses = self._guesses[node] = {drafter.name: drafter.guess(node) for drafter in self._guessers}
            self._options[node] = self.calibration_at(node).options(guesses)
        return self._options[node]

    def unguessed(self, node: Node) -> float:
        """Returns the chance that the main model picks a token that no drafter has guessed at `node`."""
        return 1 - sum(option.share for option in self.options(node))

    def asked_about(self) -> list[Node]:
        return list(self._options)

    def revise(self, node: Node, drafter: Drafter) -> None:
        """Recomputes the options of a node that already has some, after `drafter` changed its guesses."""
        self._guesses[node][drafter.name] = drafter.guess(node)
        self._options[node] = self.calibration_at(node).options(self._guesses[node])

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
        guesses = self._guesses[parent]
        return max((sure, name) for name in guesses for guess, sure in guesses[name] if guess == token)[1]


def likeliest_nodes(trees: Sequence[Tree], floors: Sequence[float]) -> list[Branch]:
    """Returns the likeliest nodes of all the trees, best first. The nth needs a chance above `floors[n]`."""
    found: list[Branch] = []
    sizes: Counter[Tree] = Counter()
    # A child is no likelier than its parent or an earlier sibling, so it waits until they are taken.
    waiting: list[tuple[float, int, Branch, int]] = []
    ties = count()

    def offer(parent: Branch, rank: int) -> None:
        tree, node, chance = parent
        if rank < len(options := tree.options(node)) and tree.depth_below(node):
            heapq.heappush(waiting, (-chance * min(options[rank].share, _SUREST), next(ties), parent, rank))

    for tree in trees:
        offer(Branch(tree, tree.root, 1.0), 0)
    while waiting and len(found) < len(floors) and -waiting[0][0] > floors[len(found)]:
        chance, _, parent, rank = heapq.heappop(waiting)
        if sizes[tree := parent.tree] < tree.most:
            sizes[tree] += 1
            found.append(Branch(tree, tree.child(parent.node, rank), -chance))
            if tree.can_branch:
                offer(parent, rank + 1)
            offer(found[-1], 0)
    return found
