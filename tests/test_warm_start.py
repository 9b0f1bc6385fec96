"""What one command leaves for the next, and what the next then does without."""

import sys

import gguf
import pytest

from draftline import Engine
from draftline.models import formats
from draftline.models.header import read_model
from draftline.storage import folders
from tests.rigs import tiny
from tests.rigs.process import draftline


@pytest.fixture
def own_cache(kernels, tmp_path, monkeypatch):
    built = folders.cache("kernels")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    folders.cache("").mkdir(parents=True)
    folders.cache("kernels").symlink_to(built)


def test_a_warm_run_imports_nothing_for_downloads_conversions_or_schemas(
    hub, own_cache, tmp_path, draft_gguf
):
    hub.add("o/d", {"d-Q8_0.gguf": draft_gguf})
    hub.add("o/st", {path.name: path for path in tiny.write_folder(tmp_path / "st").iterdir()})
    ask = ("run", "Hi", "-n", 3, "-m", "o/st:Q8_0", "-md", "o/d")
    assert draftline(*ask).returncode == 0
    done = draftline(*ask, program=(sys.executable, "-X", "importtime", "-m", "draftline"))
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 0
    assert "numpy" in imported
    assert not imported & {
        "asyncio",
        "httpx2",
        "gguf",
        "jinja2",
        "jsonschema",
        "filelock",
        "prompt_toolkit",
        "pygments.lexers",
    }


def test_a_command_leaves_nothing_that_could_mislead_the_next_planner(own_cache, main_gguf, draft_gguf):
    def start():
        with Engine(model=main_gguf, draft=draft_gguf) as engine:
            state = engine._pair.planner.state
            stats = state.drafters["model"]
            first = state.main.of(4), stats.costs.of(1), stats.acceptance, state.read.weights
            engine.generate("Hi", max_tokens=40)
            assert state.main.timed
            return first

    assert start() == start()


@pytest.mark.parametrize(
    "damage",
    [
        lambda _: "",
        lambda _: "[[1], null, 3]",
        lambda _: '{"24": [1, 2]}',
        lambda text: text.replace("0.", "-9e999, 0.", 1),
        lambda _: "[[-5], [999999], 0]",
    ],
)
def test_damaged_records_are_made_again(own_cache, tmp_path, damage):
    path = tiny.write_gguf(tmp_path / "m.gguf", vocabulary=tiny.tokens() + [f"w{n}" for n in range(11_000)])

    def answer():
        with Engine(model=path) as engine:
            return engine.generate("Hi", max_tokens=20, seed=1).tokens

    expected = answer()
    for name in ("headers", "vocabularies"):
        (record,) = folders.cache(name).iterdir()
        record.write_text(damage(record.read_text()))
    assert answer() == expected


def test_a_header_read_again_is_the_same_until_its_file_changes(own_cache, tmp_path):
    for letter in ("w", "w", "longer"):
        words = tiny.tokens() + [f"{letter}{n}" for n in range(11_000)]
        path = tiny.write_gguf(tmp_path / "m.gguf", vocabulary=words)
        for _ in range(2):
            assert [word.decode() for word in read_model(path).array("tokenizer.ggml.tokens")] == words


def test_our_table_of_formats_is_that_of_the_gguf_package():
    theirs = {kind.name: (int(kind), *sizes) for kind, sizes in gguf.GGML_QUANT_SIZES.items()}
    assert {name: theirs[name] for name in formats.SIZES} == formats.SIZES
