"""What users stored with earlier releases must open, and go on. Those releases wrote `released/`."""

import json
import shutil
from pathlib import Path

import pytest

from draftline.batch.fingerprint import of_row
from draftline.batch.rows import Row
from draftline.batch.shapes import SHAPES
from tests.rigs.process import assert_refused, draftline, json_of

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


TABLE = ("batch", "orders.csv", "--column", "text", "--table", "answered.csv", "-P", "mine")


def test_a_batch_with_a_table_follows_its_sorted_input():
    def tokens():
        return [json.loads(line)["tokens"] for line in Path("answered.csv.jsonl").read_text().splitlines()]

    before, (header, *rows) = tokens(), Path("orders.csv").read_text().splitlines()
    Path("orders.csv").write_text("\n".join([header, "D4;four;4", *reversed(rows)]))
    assert (json_of(*TABLE)["kept"], tokens()[:0:-1]) == (3, before)
    assert b"\nD4;four;4;" in Path("answered.csv").read_bytes()


@pytest.mark.parametrize("edit", [(b"C@", b"Mine"), (b"B2", b"B7"), (b"error", b"error;note")])
def test_a_table_that_was_edited_is_left_alone(edit):
    Path("answered.csv").write_bytes(edited := Path("answered.csv").read_bytes().replace(*edit))
    assert_refused(draftline(*TABLE), "edited")
    assert Path("answered.csv").read_bytes() == edited


def test_a_table_is_copied_if_an_edit_could_hide_in_a_row_that_has_changed():
    Path("answered.csv").write_bytes(edited := Path("answered.csv").read_bytes().replace(b"B2", b"B7"))
    Path("orders.csv").write_text(Path("orders.csv").read_text().replace("two", "2"))
    assert (json_of(*TABLE)["answered"], Path("answered.csv.replaced").read_bytes()) == (1, edited)


def test_a_row_for_the_completions_route_keeps_its_digest():
    asked = SHAPES["body"]({"url": "/v1/completions", "body": {"prompt": "x"}})
    assert of_row(Row(1, 1, prompt=asked.prompt, options=asked.options), "").endswith(":9a4667a55bf9")
