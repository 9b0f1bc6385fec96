import json
import shlex
import sys
from contextlib import chdir
from dataclasses import dataclass, field

import pytest

from draftline import InputError
from draftline.bench.figures import Ratio
from draftline.bench.prompts import Case, built_in, read_prompts
from draftline.bench.report import report_on
from draftline.bench.run import affordable_tokens, interleave
from draftline.bench.systems import Ours, Sample
from draftline.decoding.job import Pass
from draftline.settings.resolve import resolve
from tests.rigs.in_process import draftline, json_of
from tests.rigs.peer import PEER
from tests.rigs.process import assert_refused, on_terminal


@dataclass
class Scripted:
    name: str
    seconds: dict
    passes: tuple = ()
    order: list = field(default_factory=list)

    def run(self, prompt, max_tokens):
        self.order.append(f"{self.name} {prompt}")
        text = "odd" if (self.name, prompt) == ("peer", "b") else "usual"
        return Sample(text, max_tokens, 100, 4, self.seconds[prompt], passes=self.passes)

    def peak_memory(self):
        return None


def report_of(ours, peers=(), changed=False):
    samples = interleave([*ours, *peers], ["a", "b"], 11, lambda done, total: None)
    return report_on(ours, peers, samples, ["prose", "code"], 11, changed=changed)


def test_systems_are_interleaved_and_figures_match_a_count_by_hand():
    order, passes = [], (Pass(5, 0.3, 3, 1), Pass(5, 0.5, 2, 2), Pass(2, 0.2, 1, 0), Pass(1, 0.1, 0, 0))
    plain, auto = (
        Scripted("plain", {"a": 4, "b": 6}, (), order),
        Scripted("auto", {"a": 1, "b": 3}, passes, order),
    )
    report = report_of([plain, auto], [Scripted("peer", {"a": 5, "b": 15}, (), order)])
    assert order == ["plain a", "auto a", "peer a", "auto b", "peer b", "plain b"]
    _, auto, peer = report.systems
    assert (auto.tokens_per_second, auto.speed_up, auto.tokens_per_pass) == (5, Ratio(2.5, 2, 4), 2.5)
    assert (auto.speed_up_by_kind, auto.same_text) == ({"prose": 4, "code": 2}, 2)
    assert auto.acceptance_by_position == pytest.approx([2 / 3, 1 / 2, 0])
    assert (peer.auto_speed_up.overall, peer.same_text, peer.prompt_tokens_per_second) == (5, 1, 25)
    assert report.seconds_by_width == {1: 0.1, 2: 0.2, 5: 0.4}
    assert report.verdict.startswith("Cannot tell from 2 answers each")


def test_a_steady_lead_wins():
    seconds = {"plain": {"a": 5, "b": 10}, "auto": {"a": 2, "b": 4}, "peer": {"a": 10, "b": 20}}
    plain, auto, peer = (Scripted(name, own) for name, own in seconds.items())
    assert report_of([plain, auto], [peer]).verdict == (
        "auto wins: 2.50 times the speed of plain decoding, with the same text, "
        "and 5.00 times the speed of the fastest peer, peer."
    )


@pytest.mark.parametrize(
    ("auto", "fixed", "winner", "words"),
    [
        (1, 1, "plain", "no difference"),
        (0.98, 2, "plain", "no difference"),
        (0.5, 0.49, "auto", "2.00"),
        (0.5, 0.4, "fixed", "2.50"),
    ],
)
def test_noise_makes_no_winner(auto, fixed, winner, words):
    seconds = {"plain": 1, "fixed": fixed, "auto": auto}
    report = report_of(
        [Scripted(name, dict.fromkeys("ab", own)) for name, own in seconds.items()], changed=True
    )
    assert (report.winner, words in report.verdict, "changed" in report.verdict) == (
        winner,
        True,
        winner != "plain",
    )


def test_a_repeated_prompt_gains_nothing_from_the_run_before(engine):
    system = Ours("auto", engine, {"temperature": 0, "drafters": "phrases"})
    first, second = (system.run("Hi", 30) for _ in range(2))
    kept = [sample.drafters.get("phrases", {}).get("accepted", 0) for sample in (first, second)]
    assert max(kept) < 8
    assert len(engine._pair.planner.state.text._owners[""].phrases) <= 3 * sum(
        one.width for one in second.passes
    )
    engine.reset()
    assert engine.generate("Hi", max_tokens=1).cached_tokens == 0


@pytest.mark.parametrize(("seconds", "tokens"), [(0.05, 96), (0.25, 40), (5, 16)])
def test_a_slow_model_gets_shorter_answers(seconds, tokens):
    assert affordable_tokens([Sample("", 5, 1, 1, 4 * seconds)] * 6, prompts=5) == tokens


@pytest.fixture
def bench(tmp_path, main_gguf, draft_gguf, kernels):
    (tmp_path / "prompts.txt").write_text("One\nTwo\n")
    return ("bench", tmp_path / "prompts.txt", "-m", main_gguf, "-md", draft_gguf, "-t", 1)


def test_a_default_run_on_a_terminal(main_gguf, draft_gguf, kernels):
    status, shown = on_terminal("bench", "-m", main_gguf, "-md", draft_gguf, "-n", 24, "-t", 1)
    assert (status, [case.kind for case in built_in()]) == (
        0,
        ["prose", "code", "editing", "summary", "maths"],
    )
    for words in ("Measuring 30 answers", "article", "fixed 8", "editing", "by width", "█"):
        assert words in shown
    answers = 10 if "more answers" in shown else 5  # An unclear result gets a second round.
    assert f"{answers} of {answers}" in shown
    assert "plain decoding" in shown.splitlines()[-1]


def test_a_peer_is_started_and_asked_what_draftline_is_asked(tmp_path, bench, main_gguf, engine):
    peer = "[mock]=" + shlex.join([sys.executable, "-c", PEER, str(tmp_path / "log"), "{model}"])
    arguments = (*bench, "--temp", 0, "--lengths", 3, "--draft-max", 5, "--repeats", 2, "--peer", peer)
    rows = {row["name"]: row for row in json_of(*arguments)["systems"]}
    assert [(name, row["same_text"]) for name, row in rows.items()] == [
        *((name, 4) for name in ("plain", "article", "fixed 3", "auto", "as set")),
        ("[mock]", 0),
    ]
    assert (rows["[mock]"]["tokens_per_second"], rows["[mock]"]["prompt_tokens_per_second"]) == (20, 15)
    assert rows["[mock]"]["auto_speed_up"]["overall"] == pytest.approx(rows["auto"]["tokens_per_second"] / 20)

    asked = json.loads((tmp_path / "log").read_text().splitlines()[-1])
    assert (asked["prompt"], asked["model"]) == (engine.tokenize("Two"), str(main_gguf))
    assert (asked["n_predict"], asked["temperature"], asked["cache_prompt"]) == (96, 0, False)
    shown = draftline(*arguments, "-n", 4).stdout
    assert (shown.endswith("the fastest peer, [mock].\n"), "\x1b" in shown) == (True, False)


def test_a_peer_that_dies_is_quoted(bench):
    peer = "mock=" + shlex.join([sys.executable, "-c", "raise SystemExit('bad flag')"])
    assert_refused(draftline(*bench, "--peer", peer), "mock", "bad flag", status=1)


def test_the_winner_is_saved_as_a_profile_that_works_from_anywhere(bench, main_gguf, monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    system = 'Say "é"\n\\ \x7f 😀'
    arguments = (*bench, "-m", main_gguf.name, "-n", 8, "-s", system, "--stop", "zz", "--save", "Mine")
    with chdir(main_gguf.parent):
        report = json_of(*arguments)
    saved = resolve("mine", {})
    assert (saved.model, saved.system, saved.stop) == (str(main_gguf), system, ("zz",))
    assert (saved.max_tokens, saved.seed) == (None, None)
    strategies = {"plain": "off", "auto": "auto"}
    assert saved.strategy == strategies.get(report["winner"], "fixed")
    assert json_of("run", "Hi", "-P", "mine", "-n", 2)["strategy"] == saved.strategy
    assert_refused(draftline(*arguments), "mine.toml exists already")


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--lengths", "0"], "--lengths"),
        (["--save", "a b"], "cannot name a profile"),
        (["--peer", "llama-server"], "NAME=COMMAND"),
        (["--peer", "a=b", "--peer", "a=c"], "Two peers"),
        (["--peer", "a=b {draft}", "-md", "none"], "there is none"),
    ],
)
def test_bad_options_are_refused_before_any_work(bench, arguments, words):
    assert_refused(draftline(*bench, *arguments), words)


def test_prompt_files(tmp_path):
    path = tmp_path / "p.jsonl"
    path.write_text('{"category": "x", "prompt": "a\\nb"}\r\n\r\n{"Prompt": "c"}', encoding="utf-16")
    assert read_prompts(path) == [Case("a\nb", "x"), Case("c")]
    path.write_text('{"prompt": "a"}\n\n{"text": "c"}')
    with pytest.raises(InputError, match="Line 3"):
        read_prompts(path)


def test_a_lead_that_the_prompts_disagree_on_makes_no_winner():
    seconds = {"plain": {"a": 1, "b": 1}, "fixed 2": {"a": 0.6, "b": 0.9}, "auto": {"a": 0.8, "b": 1}}
    report = report_of([Scripted(name, own) for name, own in seconds.items()])
    assert (report.is_decided, report.winner, report.verdict.startswith("Cannot tell")) == (
        False,
        "auto",
        True,
    )
