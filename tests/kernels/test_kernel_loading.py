"""Building the kernels, and doing without them."""

import os

import pytest

from draftline import Engine, InputError
from draftline.backend.kernels import build
from tests.rigs import tiny
from tests.rigs.instruction_sets import HARNESS, QUICKLY, compiler_with
from tests.rigs.process import assert_refused, draftline, json_of


@pytest.fixture
def ask(main_gguf, draft_gguf):
    return ("run", "Hi", "-n", 5, "-m", main_gguf, "-md", draft_gguf)


@pytest.fixture
def no_compiler(tmp_path):
    return {name: value for name, value in os.environ.items() if name != "CC"} | {"PATH": str(tmp_path)}


@pytest.fixture
def empty_cache(kernels, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", compiler_with(QUICKLY, tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path / "cache" / "draftline" / "kernels"


def test_with_no_compiler_it_answers_and_says_once_why_it_is_slower(empty_cache, no_compiler, ask):
    done = draftline(*ask, "--json", "--no-stats", env=no_compiler)
    (note,) = done.stderr.splitlines()
    assert "slower" in note
    assert "no C compiler" in note
    assert '"kernels": false' in done.stdout
    assert '"generated_tokens": 5' in done.stdout
    assert_refused(draftline(*ask, "--kernels", "on", env=no_compiler), "no C compiler", "install")


def test_a_cached_build_needs_no_compiler(kernels, no_compiler, ask):
    assert json_of(*ask, env=no_compiler)["kernels"] is True


def test_a_damaged_build_is_replaced(kernels, empty_cache, ask):
    cached = empty_cache / f"{build.fingerprint()}.so"
    assert json_of(*ask)["kernels"] is True
    whole = cached.read_bytes()
    cached.write_bytes(whole[: len(whole) // 2])  # Loading that would end the process with SIGBUS.
    assert json_of(*ask)["kernels"] is True
    assert sorted(empty_cache.iterdir()) == [cached.with_suffix(".sha256"), cached]
    assert cached.stat().st_size == len(whole)


def test_a_cache_that_cannot_be_written_costs_only_a_build(empty_cache, ask):
    empty_cache.parent.parent.write_text("a file where the folder should be")
    assert json_of(*ask)["kernels"] is True


@pytest.mark.parametrize(
    ("sabotage", "cause"),
    [
        (["-include", "absent.h"], "did not compile"),
        (["-include", HARNESS / "finds_no_format.h"], "self-test (the kernels did not take"),
        (["-include", HARNESS / "wrong_infinity.h"], "self-test (attention is wrong"),
    ],
    ids=["compile", "nothing taken", "wrong"],
)
def test_a_bad_build_is_never_used_or_kept(
    empty_cache, tmp_path, monkeypatch, main_gguf, notes, sabotage, cause
):
    monkeypatch.setenv("CC", compiler_with([*QUICKLY, "-w", *sabotage], tmp_path))
    with Engine(model=main_gguf, strategy="off", reporter=notes) as engine:
        assert engine.generate("Hi", max_tokens=2).kernels is False
    (note,) = notes.all
    assert cause in note
    assert list(empty_cache.iterdir()) == []


def test_a_format_that_is_not_covered_runs_on_stock_kernels(tmp_path, draft_gguf, notes):
    path = tiny.write_gguf(tmp_path / "m.gguf", kind="NVFP4")
    with Engine(model=path, draft=draft_gguf, reporter=notes) as engine:
        assert engine.generate("Hi", max_tokens=2).kernels is False
    assert "cover only F32, F16, BF16, Q8_0" in notes.all[-1]
    with pytest.raises(InputError, match="--kernels on cannot be met"):
        Engine(model=path, kernels="on")


def test_off_is_off(main_gguf, notes):
    with Engine(model=main_gguf, kernels="off", strategy="off", reporter=notes) as engine:
        assert engine.generate("Hi", max_tokens=2).kernels is False
    assert notes.all == []
