import getpass
import json
import signal
import socket
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from draftline.backend.kernels import build
from draftline.backend.kernels.errors import UnavailableError
from draftline.bench import pass_costs, random_weights
from draftline.decoding import acceptance
from draftline.placement import memory
from draftline.storage import folders
from tests.rigs import architectures, heads, process, tiny
from tests.rigs.in_process import draftline, json_of
from tests.rigs.process import assert_refused


@pytest.fixture(autouse=True)
def _self_test_only_where_asked(kernels, monkeypatch, request):
    if "self_test" not in request.node.name:
        monkeypatch.setattr(build, "self_test", lambda _: None)


@pytest.fixture
def report(tmp_path):
    return lambda *options: json_of("bench", "--report", tmp_path / "r.md", *options)


def test_on_the_users_pair_it_runs_the_self_test_and_names_nothing_of_theirs(report, tmp_path):
    (folder := tmp_path / "private").mkdir()
    main = tiny.write_gguf(folder / "secret-main.gguf", edit=lambda writer: writer.add_name("secret name"))
    (profile := folder / "secret.toml").write_text(f'model = "{main}"\nsystem = "secret"\nstop = ["a"]\n')
    found = report("-P", profile, "-md", tiny.write_gguf(folder / "secret-draft.gguf", noise=0.08))
    markdown, stored = ((tmp_path / f"r.{suffix}").read_text() for suffix in ("md", "json"))
    assert (json.loads(stored), found["build"]["self_test"]) == (found, "passed")
    assert [*map(int, found["costs"]["by_width"])] == [*pass_costs.WIDTHS]
    assert found["costs"]["by_threads"]["1"].keys() == {"1", "8"}
    plain, _, of_model, of_answer = found["text"]["comparisons"]
    assert [one["differs_at"] for one in found["text"]["comparisons"]] == [None] * 4
    assert (plain["drafted"], of_model["drafted"] > of_model["accepted"], of_answer["accepted"] > 30) == (
        0,
        True,
        True,
    )
    assert markdown.count("| the same |") == 4
    for private in ("secret", "private", "/tmp", "sky", getpass.getuser(), socket.gethostname()):
        assert len(private) < 3 or private not in markdown + stored


def test_without_a_model_it_needs_no_network_and_cuts_random_ones_to_fit(report, monkeypatch, hub):
    small = replace(random_weights.LLAMA_8B, width=256, hidden=512, heads=4, kv_heads=2, vocabulary=4000)
    monkeypatch.setattr(random_weights, "LLAMA_8B", small)
    monkeypatch.setattr(random_weights, "LLAMA_1B", replace(small, layers=16, tied=True))
    monkeypatch.setattr(memory, "available", lambda: 3 * 10**9)
    found = report()
    assert (found["main"]["layers"], found["draft"]["layers"], found["main"]["vocabulary"]) == (4, 2, 500)
    assert ("1/8 of their layers" in found["weights"], hub.requests) == (True, [])
    assert not [*folders.cache("").glob("report-*")]
    monkeypatch.setattr(memory, "available", lambda: 10**8)
    assert_refused(draftline("bench", "--report", folders.cache("r.md")), "make room", status=1)


def test_the_random_weights_are_deleted_even_after_a_crash(tmp_path):
    program = """
import os
from draftline.__main__ import main
from draftline.bench import random_weights
random_weights.write_random = lambda path, *_: (path.touch(), print(path, flush=True), os.abort())
main()
"""
    done = process.draftline("bench", "--report", tmp_path / "r.md", program=[sys.executable, "-c", program])
    assert (done.returncode, Path(done.stdout.strip()).name) == (-signal.SIGABRT, "random-8b.gguf")
    assert not Path(done.stdout.strip()).parent.exists()  # The output ended only when the sweeper did.


@pytest.mark.parametrize("kind", ["alone", "hybrid", "MTP", "DFlash"])
def test_other_kinds_of_pair(report, tmp_path, main_gguf, kind):
    main, draft = heads.pair(tmp_path, kind) if kind in heads.KINDS else (main_gguf, "none")
    main = architectures.write(tmp_path / "m.gguf", "qwen35") if kind == "hybrid" else main
    found = report("-m", main, "-md", draft)
    assert (bool(found["draft"]), bool(found["text"]["draft_step"])) == (draft != "none",) * 2
    assert {one["differs_at"] for one in found["text"]["comparisons"]} == {None}
    assert len(found["costs"]["by_width"]) == len(pass_costs.WIDTHS)


def test_a_text_that_differs_is_reported(tmp_path, main_gguf, draft_gguf, monkeypatch):
    def takes_any_guess(row, sampler):
        return next(iter(row.guesses), None) or sampler.pick(row.logits, row.history)

    monkeypatch.setattr(acceptance, "exact", takes_any_guess)
    shown = draftline("bench", "--report", tmp_path / "r.md", "-m", main_gguf, "-md", draft_gguf).stdout
    assert (shown, "| DIFFERENT at token" in shown) == ((tmp_path / "r.md").read_text(), True)


def test_a_failure_of_the_kernels_is_reported_without_its_paths(report, main_gguf, monkeypatch):
    def fail(built):
        raise UnavailableError(f"they failed their self-test (cannot open {built})", "report it")

    monkeypatch.setattr(build, "self_test", fail)
    assert report("-m", main_gguf)["build"]["self_test"] == "they failed their self-test"


def test_the_prediction_is_the_papers():
    flat = pass_costs.predict({1: 0.01, 32: 0.01}, 0.0015)
    assert (flat[3].draft_length, flat[3].speed_up) == (5, pytest.approx((1 - 0.8**6) / 0.2 / 1.75))
    assert {(one.draft_length, one.speed_up) for one in pass_costs.predict({1: 1, 8: 8}, 0)} == {(0, 1)}


def test_a_slow_machine_gets_fewer_turns(monkeypatch):
    def slow():
        now[0] += 10
        return 10

    now = [0.0]
    monkeypatch.setattr(pass_costs.time, "monotonic", lambda: now[0])
    assert pass_costs._medians(dict.fromkeys("abcd", slow), 25, lambda _: None) == dict.fromkeys("abc", 10)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["r.txt"], "end r.txt with .md"),
        (["absent/r.md"], "cannot be written"),
        (["notes.md"], "notes.md exists, and is no earlier report"),
        (["data.md"], "data.json exists"),
        (["r.md", "--temp", 1], "takes no --temp"),
        (["r.md", "--rpc", "127.0.0.1:1"], "takes no --rpc"),
        (["r.md", "--save", "x"], "takes no --save"),
        (["r.md", "notes.md"], "takes no FILE"),
        (["r.md", "-md", "d.gguf"], "name a model with --model"),
    ],
)
def test_what_it_refuses(tmp_path, monkeypatch, arguments, words):
    monkeypatch.chdir(tmp_path)
    for name in ("notes.md", "data.json"):
        (tmp_path / name).write_text("mine")
    assert_refused(draftline("bench", "--report", *arguments), words)
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {
        "notes.md": "mine",
        "data.json": "mine",
    }


def test_an_earlier_report_is_replaced(report, main_gguf, draft_gguf, tmp_path):
    report("-m", main_gguf)
    report("-m", main_gguf, "-md", draft_gguf)
    assert json.loads((tmp_path / "r.json").read_text())["draft"]
