"""Downloads that are killed, broken off or damaged."""

import shutil
import subprocess
import time
from pathlib import Path

import pytest

from draftline.models import download
from tests.rigs import tiny
from tests.rigs.in_process import draftline, json_of
from tests.rigs.process import DRAFTLINE

PULL = ("pull", "-m", "o/m")


@pytest.fixture
def model(hub, tmp_path, main_gguf, monkeypatch):
    """Large enough for its header to be a small part of it."""
    monkeypatch.setattr(download, "_RETRY_SECONDS", (0.001,) * 3)
    path = shutil.copy(main_gguf, tmp_path / "m.gguf")
    with path.open("ab") as file:
        file.write(bytes(range(251)) * 30_000)
    hub.add("o/m", {"Q8_0/m.gguf": path})
    return path


def parts(model):
    return list(model.parent.rglob("draftline-unfinished/Q8_0/m.gguf/*"))


def broken_off_at(share, hub, model):
    """Returns the part that is left."""
    hub.break_after, hub.ignores_ranges = int(share * model.stat().st_size), True
    assert_failed(draftline(*PULL), "broke off", "run it again")
    hub.break_after, hub.ignores_ranges, hub.bytes_sent = None, False, 0
    (part,) = parts(model)
    return part


def assert_failed(done, *words):
    *progress, last = done.stderr.splitlines()
    assert (done.returncode, [word for word in ("Error: ", *words) if word not in last]) == (1, []), (
        done.stderr
    )
    assert all(line.startswith("Downloading") for line in progress)


def assert_pulled(model):
    assert Path(json_of(*PULL)["model"]).read_bytes() == model.read_bytes()
    assert [row["kind"] for row in json_of("models", "list") if row["spec"].startswith("o/m")] == [
        "downloaded"
    ]


def test_a_download_killed_at_60_percent_goes_on_from_there(hub, model):
    hub.stall_at = int(0.6 * model.stat().st_size)
    with subprocess.Popen([DRAFTLINE, *PULL]) as child:
        while child.poll() is None and [part.stat().st_size for part in parts(model)] != [hub.stall_at]:
            time.sleep(0.01)
        child.kill()
    hub.stall_at, hub.bytes_sent = None, 0
    assert_pulled(model)
    assert 0.39 < hub.bytes_sent / model.stat().st_size <= 0.45


@pytest.mark.parametrize("trouble", ["the file has changed", "ranges are ignored", "the part is damaged"])
def test_a_rerun_that_cannot_go_on_still_ends_with_the_right_bytes(hub, model, trouble):
    part = broken_off_at(0.6, hub, model)
    hub.ignores_ranges = trouble == "ranges are ignored"
    if not hub.ignores_ranges:
        with (model if trouble == "the file has changed" else part).open("r+b") as file:
            file.seek(10**6)
            file.write(b"other bytes")
    assert_pulled(model)


def test_connections_that_keep_breaking_are_taken_up_again(hub, model):
    hub.break_after = model.stat().st_size // 5
    assert_pulled(model)
    assert hub.bytes_sent < 1.05 * model.stat().st_size


@pytest.mark.parametrize("in_xet", [False, True])
def test_a_download_that_gets_no_further_says_so_and_keeps_its_part(hub, model, monkeypatch, in_xet):
    if in_xet:  # Its own way of downloading is not offered here, and must not be needed.
        monkeypatch.delenv("HF_HUB_DISABLE_XET", raising=False)
        hub.extra_headers = {"X-Xet-Hash": "ab" * 32, "X-Xet-Refresh-Route": f"{hub.url}/absent"}
    broken_off_at(0.5, hub, model)
    assert_pulled(model)
    assert hub.bytes_sent < 0.55 * model.stat().st_size


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_a_file_that_does_not_match_its_checksum_is_never_used(hub, tmp_path, monkeypatch, name):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    folder = tiny.write_folder(tmp_path / "st")
    hub.add("o/m", {path.name: path for path in folder.iterdir()})
    hub.damaged[name] = tmp_path / "damaged"
    hub.damaged[name].write_bytes((folder / name).read_bytes()[:-1] + b"?")
    assert_failed(draftline(*PULL), name, "checksum")
    assert not [path for path in (tmp_path / "huggingface").rglob(name) if path.is_file()]
    hub.damaged.clear()
    assert json_of(*PULL)["model"]


def test_an_unfinished_download_is_listed_and_can_be_removed(hub, model):
    part = broken_off_at(0.5, hub, model)
    (row,) = (row for row in json_of("models", "list") if row["spec"] == "o/m/Q8_0/m.gguf")
    assert (row["kind"], row["bytes"]) == ("partial", part.stat().st_size)
    assert (draftline("models", "rm", "o/m", "--yes").returncode, part.exists()) == (0, False)


def test_a_busy_hub_is_asked_again_even_in_the_middle_of_a_download(hub, model):
    hub.busy_every, hub.break_after = 3, model.stat().st_size // 3
    assert Path(json_of(*PULL)["model"]).read_bytes() == model.read_bytes()
    assert len(hub.resumed) > 1
