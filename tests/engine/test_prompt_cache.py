"""The prompt cache on disk. Here every prompt of 128 tokens or more counts as slow."""

import errno
import io
import os
import shutil
import threading
from collections import namedtuple

import gguf
import numpy as np
import pytest

from draftline import Engine
from draftline.engine.block_files import BlockFiles
from draftline.storage import folders
from tests.rigs import architectures, tiny
from tests.rigs.process import SECONDS, draftline, json_of

DOCUMENT = "".join(f"Line {number} of the document. " for number in range(24))
OTHER = DOCUMENT[::-1]
ASKED = {"seed": 1, "max_tokens": 24}


@pytest.fixture(autouse=True)
def _slow(monkeypatch, kernels):
    monkeypatch.setattr("draftline.decoding.scheduler._SLOW_SECONDS", 0)


@pytest.fixture
def ask(main_gguf):
    def in_a_new_engine(prompt, **options):
        with Engine(**{"model": main_gguf, "ctx_size": 1024} | options) as engine:
            return engine.generate(prompt, **ASKED)

    return in_a_new_engine


def files():
    return sorted(folders.cache("prompts").glob("*"))


@pytest.mark.parametrize("name", architectures.NAMES)
def test_a_second_question_reads_only_the_end_on_both_models_and_has_the_cold_tokens(ask, tmp_path, name):
    pair = {
        "model": architectures.write(tmp_path / "m.gguf", name),
        "draft": architectures.write(tmp_path / "d.gguf", name, 0.1),
    }
    cold = ask(f"{DOCUMENT}And who?", **pair, draft_max=4, prompt_cache=False)
    assert files() == []
    ask(f"{DOCUMENT}Why?", **pair, draft_max=4)
    with Engine(**pair, ctx_size=1024, draft_max=4) as engine:
        draft, read = engine._pair.planner.sources["model"].cache.model, []
        extend = draft.extend
        draft.extend = lambda reads: (read.append(len(reads[0].tokens)), extend(reads))[1]
        engine.generate("Something else, which leaves holes in the cache.", **ASKED)
        read.clear()
        warm = engine.generate(f"{DOCUMENT}And who?", **ASKED)
    unread = 176 if name in architectures.RECURRENT else 64
    assert (warm.tokens, warm.accepted) == (cold.tokens, cold.accepted)
    assert read[0] <= unread >= warm.prompt_tokens - warm.cached_tokens


def test_the_longest_stored_prefix_is_used_and_texts_that_start_alike_share_files(ask):
    ask(DOCUMENT[:300])
    count = len(files())
    assert 256 < ask(DOCUMENT).cached_tokens <= 320
    assert count < len(files()) < 2.2 * count
    assert 384 < ask(DOCUMENT[:420] + OTHER[:99]).cached_tokens <= 430


def test_a_stored_prompt_serves_only_its_owner(main_gguf):
    def is_cached(**whose):
        with Engine(model=main_gguf, ctx_size=1024, threads=1) as engine:
            return engine.generate(DOCUMENT, **ASKED, **whose).cached_tokens > 0

    assert [is_cached(), is_cached(owner="ann"), is_cached(owner="bob")] == [False] * 3
    assert [is_cached(), is_cached(owner="ann"), is_cached(owner=None)] == [True] * 3


def test_a_prompt_that_is_short_or_quick_is_not_kept(ask, monkeypatch):
    ask("Hi")
    monkeypatch.setattr("draftline.decoding.scheduler._SLOW_SECONDS", 1000)
    ask(DOCUMENT)
    assert files() == []


def test_nothing_is_written_before_the_answer_is_out_and_only_the_owner_can_read_it(main_gguf):
    with Engine(model=main_gguf, ctx_size=1024) as engine:
        extend, before = engine._pair.main.extend, []
        engine._pair.main.extend = lambda reads: (before.extend(files()), extend(reads))[1]
        engine.generate(DOCUMENT, **ASKED)
    assert before == []
    assert {path.stat().st_mode & 0o777 for path in files()} == {0o600}
    assert folders.cache("prompts").stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize(
    "damage",
    [
        lambda data, _: b"",
        lambda data, _: data[:-9],
        lambda data, _: data[:999] + b"junk" + data[1003:],
        lambda _, other: other,
    ],
    ids=["empty", "cut", "changed", "another block"],
)
def test_a_damaged_block_is_dropped_and_written_again(ask, damage):
    cold = ask(DOCUMENT)
    blocks = sorted(files(), key=lambda path: -path.stat().st_mtime_ns)
    blocks[3].write_bytes(damage(blocks[3].read_bytes(), blocks[4].read_bytes()))
    again, mended = ask(DOCUMENT), ask(DOCUMENT)
    assert (again.cached_tokens, again.tokens, mended.tokens) == (96, cold.tokens, cold.tokens)
    assert mended.cached_tokens >= cold.prompt_tokens - 32


def test_what_other_weights_or_other_kernels_have_read_is_not_used(ask, tmp_path):
    path = tiny.write_gguf(tmp_path / "m.gguf")
    ask(DOCUMENT, model=path)
    assert ask(DOCUMENT, model=path, kernels="off").cached_tokens == 0
    tiny.write_gguf(path, noise=0.1)
    assert ask(DOCUMENT, model=path).cached_tokens == 0


def test_the_next_request_does_not_wait_for_the_last_one_to_be_stored(ask, main_gguf):
    with Engine(model=main_gguf, ctx_size=2048, parallel=1) as engine:
        extend, stored = engine._pair.main.extend, []
        engine._pair.main.extend = lambda reads: (stored.append(len(files())), extend(reads))[1]
        for answer in [engine.submit(text, max_tokens=1) for text in (DOCUMENT, OTHER)]:
            answer.result()
    assert max(stored) <= 1
    assert [ask(text).cached_tokens > 500 for text in (DOCUMENT, OTHER)] == [True, True]


def test_a_model_that_changes_its_rope_with_the_context_has_its_own_entries_and_the_same_text_in_a_batch(
    ask, tmp_path
):
    def long_rope(writer):
        writer.add_rope_scaling_type(gguf.RopeScalingType.LONGROPE)
        writer.add_rope_scaling_orig_ctx_len(1024)
        for name, factor in (("short", 1), ("long", 9)):
            writer.add_tensor(f"rope_factors_{name}.weight", np.full(tiny.HEAD // 2, factor, np.float32))

    path = tiny.write_gguf(tmp_path / "m.gguf", edit=long_rope)
    long, short = (ask(DOCUMENT, model=path, ctx_size=size) for size in (2048, 1024))
    assert (short.cached_tokens, short.tokens != long.tokens) == (0, True)
    assert ask(DOCUMENT, model=path, parallel=16, prompt_cache=False).tokens == short.tokens


def test_the_oldest_goes_first_when_it_is_full(ask):
    ask(DOCUMENT)
    limit = {"prompt_cache_size": 2.5 * sum(path.stat().st_size for path in files()) / 1e9}
    for text in (OTHER, DOCUMENT, DOCUMENT.upper()):
        ask(text, **limit)
    assert sum(path.stat().st_size for path in files()) <= limit["prompt_cache_size"] * 1e9
    assert ask(DOCUMENT, **limit).cached_tokens > 500
    assert 100 < ask(OTHER, **limit).cached_tokens < 400


def test_the_last_tenth_of_the_disk_is_never_taken(ask, monkeypatch):
    usage = namedtuple("usage", "total free")
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage(10**9, 10**8 + 100_000))
    ask(DOCUMENT)
    assert 0 < sum(path.stat().st_size for path in files()) <= 100_000


def test_a_folder_that_cannot_be_written_only_costs_time(ask, monkeypatch):
    class FullDisk(io.FileIO):
        def write(self, _):
            raise OSError(errno.ENOSPC, "No space left on device")

    expected = ask(DOCUMENT, prompt_cache=False).tokens
    monkeypatch.setattr(os, "fdopen", FullDisk)
    assert (ask(DOCUMENT).tokens, files()) == (expected, [])


def test_after_a_reset_a_prompt_is_read_again(ask, main_gguf):
    ask(DOCUMENT)
    with Engine(model=main_gguf, ctx_size=1024) as engine:
        engine.reset()
        assert engine.generate(DOCUMENT, **ASKED).cached_tokens == 0


def test_commands_use_it_unless_told_not_to_and_models_shows_and_clears_it(ask, main_gguf):
    def cached(*flags):
        return json_of(*flags, "-m", main_gguf, "-n", 2, stdin=DOCUMENT.encode())["cached_tokens"]

    ask(DOCUMENT.strip("\n"))
    assert [cached(command) > 500 for command in ("run", "chat")] == [True, True]
    assert [cached("run", "--no-prompt-cache"), cached("run", "--no-save"), cached("chat", "--no-save")] == [
        0
    ] * 3
    (row,) = (row for row in json_of("models", "list") if row["kind"] == "cache")
    assert (row["spec"], row["bytes"]) == ("prompt-cache", sum(path.stat().st_size for path in files()))
    assert (draftline("models", "rm", "prompt-cache", "--yes").returncode, files()) == (0, [])
    again = draftline("models", "rm", "prompt-cache")
    assert (again.returncode, again.stderr) == (0, "prompt-cache is empty already.\n")


def test_no_request_waits_for_the_disk(ask, main_gguf, monkeypatch):
    ask(DOCUMENT)
    size, stalled, go_on = sum(path.stat().st_size for path in files()), threading.Event(), threading.Event()
    drop = BlockFiles.drop
    monkeypatch.setattr(BlockFiles, "drop", lambda *both: (stalled.set(), go_on.wait(), drop(*both)))
    with Engine(model=main_gguf, ctx_size=1024, parallel=1, prompt_cache_size=1.2 * size / 1e9) as engine:
        try:
            engine.generate(OTHER, **ASKED)
            assert stalled.wait(SECONDS)
            assert engine.submit(DOCUMENT.upper(), **ASKED).wait(SECONDS)
        finally:
            go_on.set()
