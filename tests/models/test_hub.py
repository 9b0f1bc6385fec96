"""Downloads, by the real client from a loopback Hub."""

import os
import resource
import shutil
import socket
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from draftline.models import hub as cache
from draftline.models.hub_client import RemoteFile
from tests.rigs import heads, process, tiny
from tests.rigs.in_process import draftline, json_of
from tests.rigs.process import DRAFTLINE, SECONDS, assert_refused, on_terminal

ASK = ("Hi", "-n", 8, "--temp", 0, "-t", 1)


def test_a_pair_is_downloaded_once_into_the_standard_cache(hub, tmp_path, main_gguf, draft_gguf):
    hub.add("o/big", {"big-Q4_K_M.gguf": main_gguf, "big-Q8_0.gguf": draft_gguf})
    hub.add("o/small", {"small-Q4_K_M.gguf": main_gguf, "small-Q8_0.gguf": draft_gguf})
    pair = ("-m", "o/big", "-md", "o/small")
    expected = json_of("run", *ASK, "-m", main_gguf, "-md", draft_gguf, "--draft-max", 4)
    reply = json_of("run", *ASK, *pair, "--draft-max", 4)
    assert (reply["tokens"], reply["accepted"]) == (expected["tokens"], expected["accepted"])
    assert hub.downloads() == ["big-Q4_K_M.gguf", "small-Q8_0.gguf"]

    hub.requests.clear()
    paths = json_of("pull", *pair)
    assert json_of("run", *ASK, *pair)["tokens"] == expected["tokens"]
    assert hub.requests == []
    assert Path(paths["model"]).is_relative_to(tmp_path / "huggingface/hub/models--o--big/snapshots")
    assert Path(paths["draft"]).read_bytes() == draft_gguf.read_bytes()


@pytest.mark.parametrize(
    "name", ["o/m@dev:f16", "o/m@dev/sub/m-F16.gguf", "huggingface.co/o/m/blob/dev/sub/m-F16.gguf"]
)
def test_revisions_files_and_links(hub, main_gguf, draft_gguf, name):
    hub.add("o/m", {"sub/m-F16.gguf": draft_gguf})
    hub.add("o/m", {"sub/m-F16.gguf": main_gguf, "m-BF16.gguf": draft_gguf}, "dev")
    paths = json_of("pull", "-m", name)
    assert (Path(paths["model"]).read_bytes(), paths["draft"]) == (main_gguf.read_bytes(), None)


def test_a_split_model_comes_whole_and_alone(hub, tmp_path, main_gguf):
    tiny.write_gguf(tmp_path / "m-Q8_0.gguf", split=8)
    shards = {f"Q8_0/{path.name}": path for path in sorted(tmp_path.glob("m-*"))}
    hub.add("o/m", shards | {"mmproj-Q8_0.gguf": main_gguf})
    expected = json_of("run", *ASK, "-m", main_gguf)["tokens"]
    assert json_of("run", *ASK, "-m", "o/m:Q8_0")["tokens"] == expected
    assert len(shards) == 3
    assert hub.downloads() == list(shards)


def test_a_safetensors_repo_is_converted_once(hub, tmp_path, main_gguf):
    folder = tiny.write_folder(tmp_path / "st", shards=2)
    files = {path.name: path for path in folder.iterdir()}
    hub.add("o/st", files | {"consolidated.safetensors": main_gguf, "onnx/model.onnx": main_gguf})
    path = Path(json_of("pull", "-m", "o/st")["model"])
    assert (path.name, hub.downloads()) == ("st-Q4_K_M.gguf", sorted(files))

    written = path.stat().st_mtime_ns
    shutil.rmtree(tmp_path / "huggingface")
    hub.requests.clear()
    assert json_of("run", *ASK, "-m", "o/st")["generated_tokens"] == 8
    assert (hub.requests, path.stat().st_mtime_ns) == ([], written)


def test_another_architecture_is_refused_before_any_weights(hub, tmp_path, main_gguf):
    folder = tiny.write_folder(tmp_path / "st", architectures=["Gemma3ForCausalLM"])
    hub.add("o/gemma", {path.name: path for path in folder.iterdir()})
    hub.add("o/m", {"m.gguf": main_gguf})
    assert_refused(draftline("pull", "-m", "o/m", "-md", "o/gemma"), "Gemma3ForCausalLM", "GGUF")
    assert all(name.endswith(".json") for name in hub.downloads())


@pytest.mark.parametrize(
    ("draft", "failure", "words", "status"),
    [
        ("o/absent", None, ["no repo o/absent"], 2),
        ("o/m@nope", None, ["no revision nope"], 2),
        ("o/m:Q2_K", None, ["no Q2_K", "Q8_0"], 2),
        ("o/m/m-Q8.gguf", None, ["did you mean m-Q8_0.gguf"], 2),
        ("o/d", (403, "GatedRepo"), ["gated", "huggingface.co/o/d"], 2),
        ("o/m@dev", ("o/m/d.gguf", 403, "GatedRepo"), ["gated"], 2),
        ("o/d", (429, ""), ["limiting requests"], 1),
        ("o/d", (503, ""), ["503", "later"], 1),
    ],
)
def test_trouble_with_the_draft_shows_before_any_download(
    hub, monkeypatch, main_gguf, draft, failure, words, status
):
    monkeypatch.setenv("HF_TOKEN", "hf_not_to_be_shown")
    hub.add("o/m", {"m-Q8_0.gguf": main_gguf})
    hub.add("o/m", {"d.gguf": main_gguf}, "dev")
    if failure:  # A gated repo may list its files, and refuse only to serve them.
        hub.failures[failure[0] if len(failure) > 2 else draft] = failure[-2:]
    done = draftline("run", "Hi", "-m", "o/m", "-md", draft)
    assert_refused(done, *words, status=status)
    assert hub.downloads() == []
    assert "hf_not_to_be_shown" not in done.stderr


def test_a_fetched_name_stays_at_its_commit_when_the_repo_moves_on(hub, main_gguf, draft_gguf):
    hub.add("o/m", {"m-Q8_0.gguf": main_gguf})
    first = json_of("pull", "-m", "o/m:Q8_0")
    hub.add("o/m", {"m-Q8_0.gguf": draft_gguf, "m-Q4_0.gguf": draft_gguf})
    json_of("pull", "-m", "o/m:Q4_0")
    hub.requests.clear()
    assert (json_of("pull", "-m", "o/m:Q8_0"), hub.requests) == (first, [])


def test_a_head_that_does_not_match_is_refused_from_its_header(hub, tmp_path, monkeypatch):
    hub.add("o/d", {"d.gguf": heads.write(tmp_path / "d.gguf", "EAGLE-3")})
    renamed = ["zz", *tiny.tokens()[1:]]
    monkeypatch.setattr(tiny, "tokens", lambda: renamed)
    hub.add("o/m", {"m.gguf": heads.write(tmp_path / "m.gguf", "llama")})
    assert_refused(draftline("pull", "-m", "o/m", "-md", "o/d"), "token 0 is")
    assert hub.downloads() == []


def test_too_little_disk_is_said_before_any_download(hub, tmp_path, main_gguf):
    shutil.copy(main_gguf, tmp_path / "huge.gguf")
    os.truncate(tmp_path / "huge.gguf", 2 * shutil.disk_usage(tmp_path).free)
    hub.add("o/m", {"m.gguf": tmp_path / "huge.gguf"})
    assert_refused(draftline("pull", "-m", "o/m"), "need at least", "GB free", "HF_HOME", status=1)
    assert hub.downloads() == []


def test_a_disk_that_fills_keeps_what_was_finished(hub, tmp_path, main_gguf):
    def fill_up():
        resource.setrlimit(resource.RLIMIT_FSIZE, (main_gguf.stat().st_size + 1,) * 2)

    hub.add("o/m", {"m.gguf": main_gguf})
    hub.add("o/d", {"d.gguf": tiny.write_gguf(tmp_path / "d.gguf", kind="F16")})
    pull = ("pull", "-m", "o/m", "-md", "o/d")
    done = process.draftline(*pull, preexec_fn=fill_up)
    assert (done.returncode, "o/d cannot be saved" in done.stderr) == (1, True)
    assert Path(json_of(*pull)["draft"]).read_bytes() == (tmp_path / "d.gguf").read_bytes()
    assert hub.downloads() == ["d.gguf", "m.gguf"]  # The rerun asks only for the rest.


def test_a_killed_download_is_never_used_and_two_at_once_make_one(hub, tmp_path, main_gguf):
    def parts():
        return list(tmp_path.rglob("draftline-unfinished/m.gguf/*"))

    hub.add("o/m", {"m.gguf": main_gguf})
    hub.seconds_per_file, pull = SECONDS, [DRAFTLINE, "pull", "-m", "o/m", "--json"]
    with subprocess.Popen(pull) as child:
        while not any(part.stat().st_size for part in parts()) and child.poll() is None:
            time.sleep(0.01)
        child.kill()
    assert len(parts()) == 1
    assert_refused(draftline("pull", "-m", "o/m", "--offline"), "not on disk")
    hub.seconds_per_file = 0.5
    with ThreadPoolExecutor() as pool:
        first, second = pool.map(lambda _: process.json_of("pull", "-m", "o/m"), range(2))
    assert (first, Path(first["model"]).read_bytes()) == (second, main_gguf.read_bytes())
    assert (len(hub.resumed), parts()) == (1, [])


@pytest.mark.parametrize("late", ["o/m", "o/d"])
def test_a_download_that_another_command_finishes_meanwhile_is_used(hub, monkeypatch, main_gguf, late):
    def header_and_then_another_pull(remote):
        found = header(remote)
        process.json_of("pull", "-m", late)
        return found

    hub.add("o/m", {"m.gguf": main_gguf})
    hub.add("o/d", {"d.gguf": main_gguf})
    json_of("pull", "-m", "o/d" if late == "o/m" else "o/m")
    header, pull = RemoteFile.header, ("pull", "-m", "o/m", "-md", "o/d")
    monkeypatch.setattr(RemoteFile, "header", header_and_then_another_pull)
    paths = json_of(*pull)
    assert (paths, Path(paths["model"]).read_bytes()) == (json_of(*pull), main_gguf.read_bytes())


def test_a_part_may_vanish_while_the_space_for_the_rest_is_worked_out(hub, monkeypatch, tmp_path, main_gguf):
    hub.add("o/m", {"m.gguf": main_gguf})
    monkeypatch.setattr(cache, "parts", lambda: [("o/m", "m.gguf", tmp_path / "renamed")])
    assert Path(json_of("pull", "-m", "o/m")["model"]).read_bytes() == main_gguf.read_bytes()


def test_no_network(hub, monkeypatch):
    with socket.socket() as never_listens:
        never_listens.bind(("127.0.0.1", 0))
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{never_listens.getsockname()[1]}")
        assert_refused(process.draftline("pull", "-m", "o/m"), "check the network", status=1)


def test_offline_uses_only_the_standard_cache(hub, monkeypatch, tmp_path, main_gguf):
    hub.add("o/m", {"m-Q8_0.gguf": main_gguf})
    assert_refused(draftline("pull", "-m", "o/m", "--offline"), "not on disk", "draftline pull")
    assert hub.requests == []
    paths = json_of("pull", "-m", "o/m")
    hub.requests.clear()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "as-if-another-program-fetched-it"))
    assert json_of("pull", "-m", "o/m", "--offline") == paths
    assert hub.requests == []
    hub.failures["o/m"] = 503, ""
    assert json_of("pull", "-m", "o/m") == paths


def test_a_terminal_shows_a_progress_bar(hub, main_gguf):
    hub.add("o/m", {"[bold]m.gguf": main_gguf})
    hub.seconds_per_file = 0.3
    status, shown = on_terminal("pull", "-m", "o/m")
    assert status == 0
    assert "Downloading m/[bold]m.gguf" in shown
    assert "━" in shown
    assert "{0:.1f}/{0:.1f} MB".format(main_gguf.stat().st_size / 1e6) in shown
