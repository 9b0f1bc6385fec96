"""Made-up time for a real engine, so that what `auto` drafts does not depend on this machine."""

from draftline.drafting.planner_state import Priors


def counted_clock(engine, cost):
    """A pass of the main model takes `cost(width)`, and everything else next to nothing."""
    pair, spent = engine._pair, [0.0]
    extend = pair.main.extend

    def counted(reads):
        spent[0] += cost(sum(len(read.tokens) for read in reads))
        return extend(reads)

    def clock():
        spent[0] += 0.003
        return spent[0]

    pair.main.extend = counted
    pair.scheduler.clock = pair.planner.clock = clock
    pair.planner.start_from(Priors())


def flat_clock(engine):
    """Where a pass costs the same at any width, trees are wide."""
    counted_clock(engine, lambda width: 1)
