"""Threads that tune themselves, on made-up machines."""

import itertools
import os
import statistics

import pytest

from draftline import Engine
from draftline.backend import free_cpus
from draftline.backend.free_cpus import FreeCpus, Sample
from draftline.backend.thread_tuner import ThreadTuner


class Machine:
    """A pass takes 0.4 s of one core. With more threads than free cores, it takes twenty times as long."""

    def __init__(self, cores, *, tells=True, slow=0, **options):
        self.free, self.fast = cores, cores - slow
        self.tuner = ThreadTuner(cores, lambda: self.free if tells else None, **options)
        self.used = []

    def seconds(self, threads):
        return 0.4 / threads * (20 if threads > self.free else 2 if threads > self.fast else 1)

    def run(self, passes):
        """Its speed, as a share of the best."""
        total = 0
        for number in range(passes):
            width = 1 + number % 3
            self.used.append(threads := self.tuner.choose(width))
            total += (seconds := self.seconds(threads))
            self.tuner.record(width, seconds, seconds * min(threads, self.free))
        return passes * self.seconds(min(self.free, self.fast)) / total


@pytest.mark.parametrize("cores", [1, 2, 8, 16])
def test_an_idle_machine_loses_next_to_nothing(cores):
    assert Machine(cores).run(1000) > 0.99


@pytest.mark.parametrize("tells", [True, False], ids=["Linux", "by stalls alone"])
@pytest.mark.parametrize(("cores", "taken"), [(2, 1), (8, 1), (8, 5)])
def test_it_gives_way_to_other_programs_and_comes_back(cores, taken, tells):
    machine = Machine(cores, tells=tells)
    machine.run(20)
    machine.free -= taken
    assert machine.run(600) > (0.98 if tells else 0.8)
    machine.free = cores
    machine.run(2 if tells else 600)
    assert machine.run(100) > 0.98


@pytest.mark.parametrize(("slow", "settled"), [(8, 6), (0, 14)])
def test_efficiency_cores_are_added_only_if_that_is_faster(slow, settled):
    machine = Machine(14, slow=slow, first=6)
    machine.run(1000)
    assert (machine.used[0], statistics.mode(machine.used[-200:])) == (6, settled)


def test_slow_cores_are_left_out_until_they_are_fast_again():
    machine = Machine(8, slow=2)
    machine.run(100)
    assert machine.run(1000) > 0.98
    machine.fast = 8
    machine.run(1000)
    assert machine.run(100) > 0.98


def test_without_exploring_only_a_busy_machine_changes_the_count():
    machine = Machine(8, slow=2, explores=False)
    machine.run(500)
    machine.free = 5
    machine.run(5)
    assert machine.used == [8] * 500 + [5] * 5


@pytest.mark.parametrize(("others", "free"), [(0, 4), (0.3, 4), (0.7, 3), (2.1, 2), (4, 1)])
def test_free_cpus_follow_what_other_programs_use(others, free):
    now = [0.0]
    cpus = FreeCpus(lambda: Sample(now[0], 4, 100 + others * now[0]), lambda: now[0])
    assert cpus.count() is None
    now[0] = 0.5
    assert cpus.count() == free


@pytest.mark.skipif(not hasattr(os, "sched_getaffinity"), reason="only Linux has these times")
def test_only_allowed_cpus_count_and_nice_programs_do_not(tmp_path):
    def others(user, nice, elsewhere):
        lines = [f"cpu{min(os.sched_getaffinity(0))} {user} {nice} 0 0", f"cpu99999 {elsewhere} 0 0 0"]
        (tmp_path / "stat").write_text("\n".join(["cpu 9 9 9 9", *lines]))
        return free_cpus.sample(tmp_path / "stat").others / (100 / os.sysconf("SC_CLK_TCK"))

    assert others(1100, 5000, 7000) - others(100, 0, 0) == pytest.approx(10, abs=0.5)
    assert free_cpus.sample(tmp_path / "absent") is None


@pytest.mark.parametrize(("threads", "expected"), [(None, {1, 2}), (2, {2})])
def test_the_text_stays_as_the_count_changes_and_a_count_that_was_set_stays(
    kernels, main_gguf, draft_gguf, monkeypatch, threads, expected
):
    options, free = {"seed": 1, "max_tokens": 40, "draft_max": 2}, [2]
    monkeypatch.setattr("draftline.placement.loading.default_threads", lambda: 2)
    monkeypatch.setattr(FreeCpus, "count", lambda _: free[0])
    with Engine(model=main_gguf, draft=draft_gguf, threads=threads) as engine:
        calm, used = engine.generate("Hi", **options), set()
        main, passes = engine._pair.main, itertools.count()
        extend = main.extend

        def crowded_at_times(reads):
            free[0] = 1 + next(passes) // 5 % 2
            used.add(main.threads)
            return extend(reads)

        main.extend = crowded_at_times
        reply = engine.generate("Hi", **options)
    assert (reply.tokens, used) == (calm.tokens, expected)
