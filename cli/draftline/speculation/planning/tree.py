"""One round's tree of guesses from all the drafters, grown best-first as in SpecExec (arXiv 2406.02532)."""

import heapq
from collections.abc import Callable, Container, Sequence
from itertools import count
from typing import NamedTuple

from draftline.speculation.draft import Draft
from draftline.speculation.drafters.drafter import Drafter, Guess, Node
from draftline.speculation.planning.calibration import Calibration, Option


class Branch(NamedTuple):
    node: Node
    chance: float
    """That the main model picks every token down to here."""


class Tree:
    def __init__(
        self,
        history: Sequence[int],
        depth: int,
        end_tokens: Container[int],
        drafters: Sequence[Drafter],
        calibration_at: Callable[[Node], Calibration],
        *,
        can_branch: bool,
    ) -> None:
        self._can_branch = can_branch
        self.root = Node(history, len(history))
        self._last_position = len(history) + depth
        self._end_tokens = end_tokens
        self._drafters = drafters
        self._calibration_at = calibration_at
        self._guesses: dict[Node, dict[str, list[Guess]]] = {}
        self._options: dict[Node, list[Option]] = {}
        self._children: dict[tuple[Node, int], Node] = {}

    def depth_below(self, node: Node) -> int:
        return (
            0 if node.recent[-1] in self._end_tokens and node.parent else self._last_position - node.position
        )

    def options(self, node: Node) -> list[Option]:
        if node not in self._options:
            guesses = self._guesses[node] = {drafter.name: drafter.guess(node) for drafter in self._drafters}
            self._options[node] = self._calibration_at(node).options(guesses)
        return self._options[node]

    def unguessed(self, node: Node) -> float:
        """The chance that the pick there is none of its options."""
        return 1 - sum(option.share for option in self.options(node))

    def revise(self, node: Node, drafter: Drafter) -> None:
        """After `drafter` has changed its mind about a node whose options were asked for."""
        self._guesses[node][drafter.name] = drafter.guess(node)
        self._options[node] = self._calibration_at(node).options(self._guesses[node])

    def best(self, floors: Sequence[float]) -> list[Branch]:
        """The root, then the likeliest nodes. The nth of those needs a chance above `floors[n]`."""
        found: list[Branch] = []
        # A child is no likelier than its parent or an earlier sibling, so it waits until they are taken.
        waiting: list[tuple[float, int, Branch, int]] = []
        ties = count()

        def offer(parent: Branch, rank: int) -> None:
            if rank < len(options := self.options(parent.node)) and self.depth_below(parent.node):
                heapq.heappush(waiting, (-parent.chance * options[rank].share, next(ties), parent, rank))

        found.append(Branch(self.root, 1.0))
        offer(found[-1], 0)
        for floor in floors:
            if not waiting or -waiting[0][0] <= floor:
                break
            chance, _, parent, rank = heapq.heappop(waiting)
            key = parent.node, self._options[parent.node][rank].token
            if key not in self._children:
                self._children[key] = parent.node.child(key[1])
            found.append(Branch(self._children[key], -chance))
            if self._can_branch:
                offer(parent, rank + 1)
            offer(found[-1], 0)
        return found

    def as_draft(self, branches: Sequence[Branch]) -> tuple[Draft, list[Node]]:
        """And the node of each row. The likeliest path comes first: if it is kept, nothing has to move."""
        children: dict[Node | None, list[Node]] = {}
        for node, _ in reversed(branches):
            children.setdefault(node.parent, []).append(node)
        rows: dict[Node, int] = {}
        stack = [self.root]
        while stack:
            rows[node := stack.pop()] = len(rows)
            stack += children.get(node, ())
        below = [(node.parent, node.recent[-1]) for node in rows if node.parent]
        draft = Draft(
            tokens=[token for _, token in below],
            parents=[rows[parent] for parent, _ in below],
            sources=[self._source(parent, token) for parent, token in below],
        )
        return draft, list(rows)

    def _source(self, parent: Node, token: int) -> str:
        """The drafter that was surest of it."""
        guesses = self._guesses[parent]
        return max((sure, name) for name in guesses for guess, sure in guesses[name] if guess == token)[1]
