"""What users stored with the first release must open, and go on.

That release wrote the files in `released/`.
"""

import json
import shutil
from pathlib import Path

import pytest

from tests.rigs.process import draftline, json_of

RELEASED = Path(__file__).with_name("released")


@pytest.fixture(autouse=True)
def _home(tmp_path, monkeypatch):
    shutil.copytree(RELEASED, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_ENDPOINT", "http://127.0.0.1:33549")  # The loopback Hub that the model came from.
    for kind in ("cache", "config", "data"):
        monkeypatch.setenv(f"XDG_{kind.upper()}_HOME", str(tmp_path / kind))


def test_a_converted_model_is_listed_and_runs_from_a_profile():
    assert "o/st:Q8_0" in [row["spec"] for row in json_of("models", "list")]
    reply = json_of("run", "Hi", "-P", "mine")
    assert (reply["seed"], reply["strategy"], reply["generated_tokens"]) == (3, "fixed", 6)


def test_a_chat_goes_on_with_every_turn():
    (path,) = Path("data/draftline/chats").iterdir()
    before = json.loads(path.read_text())
    assert json_of("chat", "--continue", stdin=b"three")["seed"] == 3
    after = json.loads(path.read_text())
    assert after == before | {
        "messages": [*before["messages"], {"role": "user", "content": "three"}, after["messages"][-1]]
    }
    assert "2 turns" in draftline("chat", "-P", "mine", stdin=b"/load kept").stderr


@pytest.mark.parametrize("flags", [(), ("--parallel", 2, "--no-prompt-cache", "--prompt-cache-size", 1)])
def test_a_batch_keeps_its_answers_and_goes_on(flags):
    before = Path("results.jsonl").read_text().splitlines()
    Path("prompts.jsonl").write_text('"one"\n"corrected"\n"three"\n"added"\n')
    counts = json_of("batch", "prompts.jsonl", "-o", "results.jsonl", "-P", "mine", *flags)
    assert counts == {"rows": 4, "kept": 2, "answered": 2, "failed": 0, "cut": 4}
    assert Path("results.jsonl").read_text().splitlines()[::2] == before[::2]
