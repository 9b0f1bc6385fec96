"""Deepens the trees of one round with as many passes of the model drafters as pay."""

from collections.abc import Mapping, Sequence

from draftline.decoding.job import Job
from draftline.decoding.model import MAX_WIDTH
from draftline.drafting.draft_passes import DraftPasses
from draftline.drafting.drafters.drafter import Node
from draftline.drafting.round import Round
from draftline.drafting.tree import Branch, Tree, likeliest_nodes


def deepen(trees: Sequence[Tree], round_: Round, passes: DraftPasses) -> list[Branch]:
    """Runs a model drafter while that pays, and records its gain. Returns the trees' likeliest nodes."""
    name, stats = passes.source.name, passes.stats
    roots = [tree.trunk for tree in trees if name in tree.models]
    branches = likeliest_nodes(trees, round_)
    before, spent_before = round_.plan(chances(branches)), round_.spent
    while True:
        unread = _unread([*roots, *branches], name)
        unknown = [chance * tree.unguessed(node) for tree, node, chance in unread]
        if not (chosen := unread[: round_.worth_reading(chances(branches), stats, unknown)]):
            break
        # Catching up serves later rounds too, and `DraftPasses` keeps it small.
        round_.spent += min(passes.read(_by_job(chosen)), stats.costs.of(len(chosen) + 1))
        for tree, node, _ in chosen:
            for read in tree.asked_about() if stats.reach > 1 else [node]:
                tree.revise(read, tree.policy.models[name])
        branches = likeliest_nodes(trees, round_)
    if spent := round_.spent - spent_before:
        after = round_.plan(chances(branches))
        stats.record_gain(round_.saving(after.tokens - before.tokens, after.cost - before.cost + spent))
    return branches


def chances(branches: Sequence[Branch]) -> list[float]:
    return [branch.chance for branch in branches]


def _unread(branches: Sequence[Branch], name: str) -> list[Branch]:
    """Returns the branches that the drafter could read in its next pass, in the same order."""
    nodes: dict[Tree, list[Node]] = {}
    for tree, node, _ in branches:
        if name in tree.models and tree.depth_below(node):
            nodes.setdefault(tree, []).append(node)
    readable: set[Node] = set()
    for tree, own in nodes.items():
        drafter = tree.policy.models[name]
        possible = drafter.readable(own)
        readable.update([node for node in own if node in possible][: max(drafter.room, 0)])
    return [branch for branch in branches if branch.node in readable][:MAX_WIDTH]


def _by_job(branches: Sequence[Branch]) -> Mapping[Job, Sequence[Node]]:
    nodes: dict[Job, list[Node]] = {}
    for tree, node, _ in branches:
        nodes.setdefault(tree.job, []).append(node)
    return nodes
