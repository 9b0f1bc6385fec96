"""The kernels that a platform wheel holds."""

import os
import platform
import shlex
import shutil
from pathlib import Path

import pytest

from draftline import Engine, InputError, Reporter
from draftline.backend import library
from draftline.backend.kernels import build, instruction_sets, loader, prebuilt
from draftline.backend.kernels.instruction_sets import PREBUILT, SETS, prebuilt_for
from draftline.backend.kernels.native import Kernels
from draftline.storage import folders
from tests.rigs.instruction_sets import QUICKLY, compiler_with

AVX2 = "flags : avx2 fma f16c"
AVX512 = f"{AVX2} avx512f avx512bw"


@pytest.fixture
def shipped(kernels, tmp_path, monkeypatch):
    """The file of a wheel that was installed on a machine with no compiler, and an empty cache."""
    built = folders.cache("kernels") / f"{kernels.fingerprint}.so"
    monkeypatch.setattr(prebuilt, "FOLDER", tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    return Path(shutil.copy(built, prebuilt.path_of(prebuilt_for("auto"))))


def cut_short(path):
    """Loading it would end the process with SIGBUS. It is a new file, as the old one may be mapped."""
    whole = path.read_bytes()
    path.unlink()
    path.write_bytes(whole[: len(whole) // 2])


@pytest.mark.parametrize(
    ("machine", "cpu", "asked", "expected"),
    [
        ("x86_64", AVX2, "auto", "avx2"),
        ("x86_64", f"{AVX2} sse4a", "auto", "avx2-amd"),
        ("x86_64", f"{AVX2} avx_vnni", "auto", "avx-vnni"),
        ("x86_64", AVX512, "auto", "avx512"),
        ("x86_64", f"{AVX512} avx512_vnni avx_vnni", "auto", "avx512-vnni"),
        ("x86_64", f"{AVX512} avx512_vnni sse4a", "auto", "avx512-vnni-amd"),
        ("x86_64", f"{AVX512} avx512_vnni sse4a", "avx512", "avx512"),
        ("aarch64", "Features : asimddp", "auto", "neon"),
        ("aarch64", "Features : asimddp i8mm", "auto", "neon-i8mm"),
        ("arm64", "arm64 arm a-mac", "auto", "neon"),
    ],
)
def test_each_cpu_gets_the_best_build_that_it_can_run(monkeypatch, machine, cpu, asked, expected):
    monkeypatch.setattr(platform, "machine", lambda: machine)
    monkeypatch.setattr(instruction_sets, "cpu", lambda: cpu)
    assert prebuilt_for(asked).name == expected


def test_every_set_has_a_build_for_any_make_of_cpu():
    assert [one.instruction_set for one in PREBUILT if not one.for_amd] == list(SETS)


def test_it_needs_no_compiler_and_is_tested_once(shipped, monkeypatch, main_gguf):
    tested, self_test = [], build.self_test
    monkeypatch.setattr(build, "self_test", lambda path: (tested.append(path), self_test(path)))
    for _ in range(2):
        with Engine(model=main_gguf, kernels="on") as engine:
            reply = engine.generate("Hi", max_tokens=3)
        assert (reply.kernels, reply.repeatable) == (True, True)
    assert (tested, list(folders.cache("kernels").glob("*.so"))) == ([shipped], [])


def test_one_that_is_damaged_after_its_test_is_never_loaded(shipped, main_gguf):
    loader.load(Reporter())
    cut_short(shipped)
    with pytest.raises(InputError, match=r"self-test.*install draftline again"):
        Engine(model=main_gguf, kernels="on")


def test_with_a_compiler_a_damaged_one_is_replaced_by_a_build(shipped, tmp_path, monkeypatch):
    cut_short(shipped)
    monkeypatch.setenv("PATH", os.defpath)
    monkeypatch.setenv("CC", compiler_with(QUICKLY, tmp_path))
    assert loader.load(Reporter()).fingerprint == build.fingerprint()


def test_it_is_not_used_with_another_version_of_llama_cpp(shipped, monkeypatch, main_gguf):
    monkeypatch.setattr(library, "VERSION", "9.9.9")
    with pytest.raises(InputError, match="no C compiler"):
        Engine(model=main_gguf, kernels="on")


@pytest.mark.slow
def test_every_build_is_made_for_its_own_set(kernels, tmp_path, monkeypatch):
    (compiler := tmp_path / "cc").write_text(f'#!/bin/sh\nexec cc "$@" {shlex.join(QUICKLY)}\n')
    compiler.chmod(0o755)
    monkeypatch.setenv("CC", str(compiler))
    prebuilt.compile_all(tmp_path / "out")
    made = {path.name: Kernels(path).instruction_set for path in (tmp_path / "out").iterdir()}
    here = [one for one in PREBUILT if one.instruction_set in instruction_sets.of_this_machine()]
    assert made == {prebuilt.path_of(one).name: one.instruction_set for one in here}
