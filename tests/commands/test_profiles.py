"""`draftline profiles`, help and completion."""

import json
import os
import resource
import signal

import pytest

from draftline.settings.resolve import resolve
from tests.rigs.process import assert_refused, draftline, json_of


@pytest.fixture(autouse=True)
def personal(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.chdir(tmp_path)
    return tmp_path / "config" / "draftline" / "profiles"


def test_new_saves_exactly_what_the_options_meant(personal, tmp_path):
    flags = {
        "system": 'a "b"\n\x7f',
        "draft_max": 3,
        "max_tokens": -1,
        "think": False,
        "grammar": tmp_path / "g",
    }
    options = ("-s", flags["system"], "--draft-length", 3, "-n", -1, "--no-think", "--grammar", "g")
    done = draftline(
        "profiles", "new", "Mine", "-P", "commit-message", *options, "--description", "[red]Mine"
    )
    assert (done.returncode, done.stdout) == (0, f"{personal / 'mine.toml'}\n")
    assert resolve("mine", {}) == resolve("commit-message", flags)
    assert_refused(draftline("profiles", "new", "mine"), "exists already")
    assert_refused(draftline("profiles", "new", "other", "--temp", "hot"), "--temp")

    (personal / "broken.toml").write_text("tempreature = 1")
    listed = {row["name"]: row for row in json_of("profiles", "list")}
    assert [listed[name]["kind"] for name in ("mine", "smollm2")] == ["personal", "bundled"]
    assert "did you mean temperature" in listed["broken"]["error"]
    assert "[red]Mine" in draftline("profiles", "list").stdout


def test_a_profile_in_a_named_encoding_can_be_used_extended_and_shared(tmp_path):
    (tmp_path / "old.toml").write_text('model = "a/b"\nsystem = "Győr"', encoding="cp1250")
    assert_refused(draftline("run", "Hi", "-P", "old.toml"), "old.toml", "line 2", "--encoding")
    assert resolve("old.toml", {"encoding": "cp1250"}).system == "Győr"
    for name in ("mine", "shared.toml"):
        assert draftline("profiles", "new", name, "-P", "old.toml", "--encoding", "cp1250").returncode == 0
        assert resolve(name, {}).system == "Győr"
    draftline("profiles", "new", "undone", "-P", "shared.toml", "--encoding", "")
    assert resolve("undone", {}).encoding is None


def test_a_new_model_does_not_inherit_the_default_draft():
    draftline("profiles", "new", "own", "-m", "owner/repo")
    assert (resolve("own", {}).model, resolve("own", {}).draft) == ("owner/repo", None)


def test_show_says_where_each_value_came_from(tmp_path):
    (tmp_path / "p.toml").write_text('extends = "commit-message"\ndraft-max = 2')
    shown = json_of("profiles", "show", "p.toml")
    found = {name: (own["value"], own["from"] and own["from"].split("/")[-1]) for name, own in shown.items()}
    assert (found["draft-max"], found["strategy"]) == ((2, "p.toml"), ("fixed", "p.toml"))
    assert (found["temperature"], found["top-k"]) == ((0, "commit-message.toml"), (40, None))
    rows = [line.split() for line in draftline("profiles", "show", "p.toml").stdout.splitlines()]
    assert ["model", '"HuggingFaceTB/SmolLM2-1.7B-Instruct:Q8_0"', "smollm2.toml"] in rows


def test_the_commit_message_profile_wraps_a_piped_diff(main_gguf, engine):
    ask = ("run", "-P", "commit-message", "-m", main_gguf, "-md", "none", "-n", 1, "--json")
    reply = json.loads(draftline(*ask, stdin=b"+new\n").stdout)
    settings = resolve("commit-message", {})
    expected = engine.tokenize(settings.prompt_template.replace("{input}", "+new"), system=settings.system)
    assert reply["prompt_tokens"] == len(expected)


@pytest.mark.parametrize(
    ("typed", "offered"),
    [
        ("pro", "profiles"),
        ("chat --cont", "--continue"),
        ("run -P comm", "commit-message"),
        ("run --strategy f", "fixed"),
    ],
)
def test_the_shell_can_complete(typed, offered):
    asking = {"_DRAFTLINE_COMPLETE": "complete_bash", "COMP_WORDS": f"draftline {typed}"}
    done = draftline(env=os.environ | asking | {"COMP_CWORD": str(len(typed.split()))})
    assert done.stdout.split() == [offered]


def test_version():
    assert draftline("--version").stdout.startswith("draftline 0.")


def test_a_profile_that_does_not_fit_on_the_disk_leaves_nothing(tmp_path):
    def no_room():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))

    done = draftline("profiles", "new", tmp_path / "mine.toml", "--temp", 0, preexec_fn=no_room)
    assert_refused(done, "could not be written", status=1)
    assert not (tmp_path / "mine.toml").exists()
