import shutil
import threading
import time
from contextlib import closing

import pytest

from draftline import Reporter
from draftline.engine.notes import Notes
from draftline.engine.pool import FOR_EVER, ModelPool, Wanted
from draftline.errors import NoRoomError
from draftline.placement import memory
from draftline.placement.pair import pair_to_load
from draftline.settings.resolve import resolve


@pytest.fixture
def wanted(main_gguf, draft_gguf, kernels):
    def find(**options):
        settings = resolve(
            None, {"model": main_gguf, "draft": draft_gguf, "threads": 1, "ctx_size": 256} | options
        )
        return Wanted(settings, pair_to_load(settings, Reporter()))

    return find


def opened(pool, wanted, keep_alive=60, reporter=None, patience=None):
    return pool.engine(
        wanted, Notes(reporter or Reporter()), keep_alive, patience and time.monotonic() + patience
    )


def contexts(pool):
    return [entry.pair.main.context_size for entry in pool.entries]


def until(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def with_room_for(count, pool, monkeypatch):
    monkeypatch.setattr(
        memory, "available", lambda: memory.total() if len(pool.entries) < count else memory.margin()
    )


def test_engines_share_passes_but_not_their_settings_or_notes(wanted, notes):
    with ModelPool() as pool:
        first = opened(pool, wanted(ctx_size=3000, max_tokens=30, seed=1))
        second = opened(pool, wanted(ctx_size=3000, max_tokens=20, seed=2, strategy="off"), reporter=notes)
        ((entry,), sizes, gate) = pool.entries, [], threading.Event()
        extend = entry.pair.main.extend
        entry.pair.main.extend = lambda reads: (gate.wait(), sizes.append(len(reads)), extend(reads))[2]
        handles = [first.submit("Hi", think=True), second.submit("Ho")]
        gate.set()
        assert [(len(one.result().tokens), one.result().seed) for one in handles] == [(30, 1), (20, 2)]
        assert max(sizes) == 2
        (note,) = notes.all
        assert "--ctx-size 3000 is more than" in note
        first.close()
        assert second.generate("Hi").tokens


def test_a_pair_that_was_loaded_without_its_draft_is_replaced_when_that_is_wanted(wanted):
    with ModelPool() as pool:
        opened(pool, wanted(strategy="off")).close()
        with opened(pool, wanted(draft_max=2)) as engine:
            assert (engine.generate("Hi", max_tokens=9).draft_status, len(pool.entries)) == ("used", 1)


def test_the_longest_idle_pair_makes_room_and_a_busy_one_never(wanted, monkeypatch):
    with ModelPool() as pool:
        with_room_for(3, pool, monkeypatch)
        with opened(pool, wanted(ctx_size=256)):
            for size in (512, 768, 512, 1024):
                opened(pool, wanted(ctx_size=size)).close()
            assert contexts(pool) == [256, 512, 1024]


def test_with_patience_a_pair_waits_for_a_busy_one_and_then_fails(wanted, monkeypatch):
    with ModelPool() as pool:
        with_room_for(1, pool, monkeypatch)
        busy = opened(pool, wanted(), FOR_EVER)
        with pytest.raises(NoRoomError, match="models that are busy"):
            opened(pool, wanted(ctx_size=512), patience=0.5)
        threading.Timer(0.3, busy.close).start()
        opened(pool, wanted(ctx_size=512), patience=60).close()
        assert contexts(pool) == [512]


def test_idle_pairs_go_when_their_time_is_up_or_the_machine_runs_short(wanted, monkeypatch):
    with ModelPool() as pool, closing(opened(pool, wanted(), 0)):
        for size, keep_alive in ((512, FOR_EVER), (768, 600), (1024, 0.1)):
            opened(pool, wanted(ctx_size=size), keep_alive).close()
        until(lambda: contexts(pool) == [256, 512, 768])
        monkeypatch.setattr(memory, "available", lambda: 0)
        until(lambda: contexts(pool) == [256, 512])


def test_a_retired_pair_serves_its_users_to_their_end(wanted, main_gguf, tmp_path):
    own = shutil.copy(main_gguf, tmp_path / "own.gguf")
    (tmp_path / "link.gguf").symlink_to(own)
    with ModelPool() as pool:
        with opened(pool, wanted(model=own)) as engine:
            pool.retire_users_of([tmp_path / "link.gguf"])
            assert not pool.has(wanted(model=own))
            assert engine.generate("Hi", max_tokens=3).tokens
        until(lambda: not pool.entries)


def test_memory_that_a_loaded_pair_has_yet_to_take_is_not_given_away(wanted, monkeypatch):
    monkeypatch.setattr(memory, "taken", lambda: 0)
    with ModelPool() as pool:
        opened(pool, wanted(), FOR_EVER).close()
        room = memory.RESERVE + memory.margin() + pool.entries[0].pair.host_bytes * 3 // 2
        monkeypatch.setattr(memory, "available", lambda: room)
        opened(pool, wanted(ctx_size=250)).close()
        assert contexts(pool) == [250]
        monkeypatch.setattr(memory, "taken", lambda: pool.entries[0].pair.host_bytes)
        opened(pool, wanted(ctx_size=240)).close()
        assert contexts(pool) == [250, 240]


def test_a_pair_that_is_read_from_disk_is_not_kept(wanted, monkeypatch):
    with ModelPool() as pool:
        with monkeypatch.context() as short:
            short.setattr(memory, "available", lambda: memory.RESERVE)
            engine = opened(pool, wanted(), 600)
        engine.close()
        until(lambda: not pool.entries)
