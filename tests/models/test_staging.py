"""Safetensors that are downloaded only to be converted."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.rigs import process, tiny
from tests.rigs.in_process import draftline, json_of

SHARDS = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]


@pytest.fixture(autouse=True)
def _repo(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("DRAFTLINE_KEEP_SAFETENSORS", raising=False)
    hub.add("o/st", {path.name: path for path in tiny.write_folder(tmp_path / "st", shards=2).iterdir()})


@pytest.fixture
def kept(tmp_path):
    """The shards that have a copy anywhere in the caches, under any name."""

    def find():
        files = [path for name in ("huggingface", "cache") for path in (tmp_path / name).rglob("*")]
        contents = {path.read_bytes() for path in files if path.is_file()}
        return [name for name in SHARDS if (tmp_path / "st" / name).read_bytes() in contents]

    return find


def downloaded(hub):
    return [name for name in hub.downloads() if name in SHARDS]


def test_they_are_gone_after_the_conversion_and_come_again_for_another_quant(hub, kept):
    json_of("pull", "-m", "o/st:Q8_0")
    assert (kept(), [row["spec"] for row in json_of("models", "list")]) == ([], ["o/st:Q8_0"])
    json_of("pull", "-m", "o/st:Q4_0")
    assert (kept(), downloaded(hub)) == ([], sorted(SHARDS * 2))
    assert json_of("run", "Hi", "-n", 3, "-m", "o/st:Q8_0", "--offline")["generated_tokens"] == 3


@pytest.mark.parametrize("theirs", [SHARDS[:1], SHARDS])
def test_those_of_another_program_are_used_and_stay(hub, kept, theirs):
    code = f"import huggingface_hub as hf\nfor name in {theirs}: hf.hf_hub_download('o/st', name)"
    subprocess.run([sys.executable, "-c", code], check=True)
    json_of("pull", "-m", "o/st:Q8_0")
    assert (kept(), downloaded(hub)) == (theirs, SHARDS)


def test_they_can_be_kept_and_then_serve_every_quant(hub, kept, monkeypatch):
    monkeypatch.setenv("DRAFTLINE_KEEP_SAFETENSORS", "1")
    json_of("pull", "-m", "o/st:Q8_0")
    monkeypatch.delenv("DRAFTLINE_KEEP_SAFETENSORS")  # The cache is now as earlier releases left it.
    json_of("pull", "-m", "o/st:Q4_0", "--offline")
    assert (kept(), downloaded(hub)) == (SHARDS, SHARDS)
    assert "o/st:safetensors" in [row["spec"] for row in json_of("models", "list")]


def test_a_pair_of_two_quants_downloads_them_once(hub, kept):
    json_of("pull", "-m", "o/st:Q8_0", "-md", "o/st:Q4_0")
    assert (kept(), downloaded(hub)) == ([], SHARDS)


def test_commands_that_convert_at_once_do_not_delete_them_from_under_each_other(hub, kept):
    hub.seconds_per_file = 0.3
    with ThreadPoolExecutor() as pool:
        done = pool.map(lambda quant: process.draftline("pull", f"o/st:{quant}"), ("Q8_0", "Q4_0", "Q8_0"))
        assert [one.stderr for one in done if one.returncode] == []
    assert kept() == []


def test_after_a_failed_conversion_they_wait_for_the_next_try(hub, kept, tmp_path):
    (in_the_way := tmp_path / "cache/draftline/models").parent.mkdir(parents=True)
    in_the_way.touch()
    assert "cannot be converted into" in draftline("pull", "-m", "o/st").stderr
    assert (kept(), [row["kind"] for row in json_of("models", "list")]) == (SHARDS, ["partial"] * 2)
    in_the_way.unlink()
    json_of("pull", "-m", "o/st", "--offline")
    assert (kept(), downloaded(hub)) == ([], SHARDS)
