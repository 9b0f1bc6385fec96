"""Made-up time for a real engine, so that what `auto` drafts does not depend on this machine."""

from draftline.drafting.planner_state import SavedState


def counted_clock(engine, cost):
    """A pass of the main model takes `cost(width)`, and everything else next to nothing."""
    runtime, spent = engine._runtime, [0.0]
    extend = runtime.main.extend

    def counted(reads):
        spent[0] += cost(sum(len(read.tokens) for read in reads))
        return extend(reads)

    def clock():
        spent[0] += 0.003
        return spent[0]

    runtime.main.extend, runtime.memory = counted, None
    runtime.scheduler.clock = runtime.planner.clock = clock
    runtime.planner.start_from(SavedState())


def flat_clock(engine):
    """Where a pass costs the same at any width, trees are wide."""
    counted_clock(engine, lambda width: 1)
