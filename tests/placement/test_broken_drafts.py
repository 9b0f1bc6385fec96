"""A draft that draftline chose can only cost time. One that the user named must work."""

import json
import shutil
from pathlib import Path

import pytest

from draftline import Engine
from draftline.placement import siblings
from draftline.settings.profiles import bundled
from draftline.storage import folders
from tests.rigs import heads, tiny
from tests.rigs.in_process import draftline, json_of

MAIN, DRAFT = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("1.7B", "135M"))
ASK = ("run", "Hi", "-n", 6, "--temp", 0, "-t", 1, "--kernels", "off", "--json")
DAMAGE = {
    "damaged header": lambda data: data[:8] + b"\xff" * 8 + data[16:],
    "cut short": lambda data: data[:-999],
    "cannot load": lambda data: data.replace(b"blk.1.ffn_up", b"blk.1.ffn_xx"),
}


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    path = tmp_path_factory.mktemp("family") / "large.gguf"
    return tiny.write_gguf(path, kind="F32", edit=lambda writer: writer.add_tokenizer_pre("smollm"))


@pytest.fixture(scope="module")
def expected(large):
    with Engine(model=large, kernels="off", threads=1) as engine:
        return engine.generate("Hi", max_tokens=6, temperature=0).tokens


@pytest.fixture(autouse=True)
def _default_pair(hub, large, draft_gguf, tmp_path, monkeypatch):
    for kind in ("cache", "config", "data"):
        monkeypatch.setenv(f"XDG_{kind.upper()}_HOME", str(tmp_path / kind))
    hub.add(MAIN, {"main-Q8_0.gguf": large})
    hub.add(DRAFT, {"draft-Q8_0.gguf": draft_gguf})


def break_the_draft(how):
    path = Path(json_of("pull")["draft"])
    path.write_bytes(DAMAGE[how](path.read_bytes()))


def answered_without_it(cause, *options):
    done = draftline(*ASK, *options)
    assert done.returncode == 0, done.stderr
    (note,) = (line for line in done.stderr.splitlines() if "Going on without the draft model." in line)
    reply = json.loads(done.stdout)
    assert (cause in note, "model" in reply["drafters"]) == (True, False)
    was_chosen = "-m" not in options or cause == "cannot load"  # A search passes over a damaged file.
    assert reply["draft_status"] == ("failed" if was_chosen else "none")
    assert (cause in reply["draft_reason"]) == was_chosen
    return reply["tokens"]


@pytest.mark.parametrize("how", DAMAGE)
def test_one_that_draftline_chose_is_dropped_with_a_note(large, expected, how):
    break_the_draft(how)
    for options in [(), ("-P", "smollm2"), ("-m", large), ("-m", large, "-md", "auto")]:
        assert answered_without_it(how, *options) == expected
    assert answered_without_it(how) == expected
    assert answered_without_it(how, "--continue")


@pytest.mark.parametrize("how", DAMAGE)
def test_one_that_the_user_named_is_an_error_and_so_is_any_in_a_benchmark(large, tmp_path, how):
    break_the_draft(how)
    (own := tmp_path / "own.toml").write_text(f'extends = "smollm2"\ndraft = "{DRAFT}:Q8_0"')
    commands = [(*ASK, "-md", f"{DRAFT}:Q8_0"), (*ASK, "-P", own), ("bench", "--kernels", "off")]
    for command in commands + ([] if how == "cannot load" else [("check",), ("pull",)]):
        done = draftline(*command)
        assert (done.returncode, how in done.stderr, "Going on" in done.stderr) == (2, True, False)


@pytest.mark.parametrize("cause", ["503", "checksum"])
def test_a_default_draft_that_cannot_be_fetched_is_dropped(hub, expected, main_gguf, cause):
    if cause == "503":
        hub.failures[DRAFT] = (503, "")
    else:
        hub.damaged["draft-Q8_0.gguf"] = main_gguf
    assert answered_without_it(cause) == expected


def test_a_broken_main_model_is_not_blamed_on_the_draft():
    Path(json_of("pull")["model"]).write_bytes(b"")
    done = draftline(*ASK)
    assert (done.returncode, "main-Q8_0.gguf is empty" in done.stderr) == (2, True)
    assert "Going on" not in done.stderr


def test_a_damaged_head_beside_the_model_is_passed_over(large, tmp_path):
    model = shutil.copy(large, tmp_path / "big-F32.gguf")
    head = heads.write(tmp_path / "eagle3-big-Q8_0.gguf", "EAGLE-3")
    head.write_bytes(head.read_bytes()[:-999])
    done = draftline(*ASK, "-m", model, "-md", "auto")
    assert (done.returncode, f"without the head {head.name}" in done.stderr) == (0, True)
    assert f"chose {DRAFT}" in done.stderr


def test_the_draft_of_every_bundled_profile_may_be_dropped():
    layers = [bundled(path.stem).layer for path in folders.bundled_profiles().glob("*.toml")]
    drafts = {layer["draft"] for layer in layers if "draft" in layer} - {"auto"}
    assert {siblings.is_known(draft) for draft in drafts} == {True}
