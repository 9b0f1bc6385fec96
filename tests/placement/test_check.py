"""`draftline check`, `--draft auto`, `draftline models`, and memory."""

from pathlib import Path

import pytest

from draftline import Engine, InputError
from draftline.backend.layout import Layout
from draftline.models.header import Header, read_model
from draftline.placement import loading as loader
from draftline.placement import memory, siblings
from draftline.placement.footprint import footprint
from draftline.settings.resolve import resolve
from draftline.settings.schema import Settings
from draftline.text.sizes import size
from tests.rigs import architectures, process, tiny
from tests.rigs.in_process import draftline, json_of
from tests.rigs.process import assert_refused

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def findings(*arguments):
    return {one["name"]: (one["status"], one["reason"]) for one in json_of("check", *arguments)["checks"]}


def cache_bytes(header, context):
    return sum(layer.cache for layer in footprint(header, context, Layout(), on_gpu=False).layers)


@pytest.fixture
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


def test_a_remote_pair_is_judged_without_its_weights(hub, tmp_path, kernels):
    words = tiny.tokens() + [f"word-{n:060}" for n in range(9000)]  # A header that takes several ranges.
    tiny.write_gguf(tmp_path / "m.gguf", vocabulary=words, split=8)
    hub.add("o/m", {path.name: path for path in tmp_path.glob("m-*")})
    hub.add("o/st", {path.name: path for path in tiny.write_folder(tmp_path / "st").iterdir()})
    found = findings("-m", "o/m", "-md", "o/st", "-c", 1000)
    assert {name: status for name, (status, _) in found.items()} == dict.fromkeys(
        [
            "vocabulary",
            "rollback",
            "memory",
            "disk",
            "device",
            "threads",
            "kernels",
            "drafting",
            "repeatable",
        ],
        "ok",
    )
    weights = size(read_model(tmp_path / "m-00001-of-00003.gguf").weight_bytes)
    assert f"main: {weights} of weights and 1.0 MB of cache; draft: 1.4 MB" in found["memory"][1]
    assert all(name.endswith(".json") for name in hub.downloads())
    hub.ignores_ranges = True
    assert findings("-m", "o/m", "-md", "o/st", "-c", 1000)["memory"] == found["memory"]


def test_warnings_and_failures_each_have_a_reason(tmp_path, main_gguf, kernels):
    hybrid, exact = (
        architectures.write(tmp_path / "h.gguf", "lfm2"),
        tiny.write_gguf(
            tmp_path / "e.gguf", kind="NVFP4", vocabulary=tiny.tokens() + [f"[PAD{n}]" for n in range(9000)]
        ),
    )
    found = findings("-m", hybrid, "-md", exact, "-ngl", 99, "-t", 500, "-c", 3000)
    words = {"vocabulary": "swapped", "rollback": "main model is recurrent", "memory": "trained for"}
    words |= {"device": "no GPU", "threads": "more than the", "kernels": "draft model runs on llama.cpp's"}
    assert all(found[name][0] == "warning" and word in found[name][1] for name, word in words.items()), found

    other = tiny.write_gguf(
        tmp_path / "o.gguf", vocabulary=["zz", *tiny.tokens()[1:]], edit=lambda w: w.add_block_count(2000)
    )
    done = draftline("check", "-m", other, "-md", main_gguf, "-c", 2**24)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (2, "This will not work here: see memory.")
    assert all(word in done.stdout for word in ("another vocabulary", "lower --ctx-size"))


def test_the_estimate_of_a_cache_is_what_llama_cpp_allocates(tmp_path, kernels):
    path = architectures.write(tmp_path / "h.gguf", "lfm2")
    log = process.draftline("run", "Hi", "-m", path, "-n", 1, "-c", 2048, "-v").stderr
    assert f"KV buffer size = {cache_bytes(read_model(path), 2048) / 2**20:8.2f} MiB" in log


def test_weights_larger_than_memory_run_with_a_note_and_caches_are_refused(
    main_gguf, engine, monkeypatch, notes
):
    expected = engine.generate("Hi", seed=1, max_tokens=9).tokens
    monkeypatch.setattr(memory, "total", lambda *_: memory.RESERVE + 10**6)
    with Engine(model=main_gguf, ctx_size=512, reporter=notes) as squeezed:
        assert squeezed.generate("Hi", seed=1, max_tokens=9).tokens == expected
    assert ["read from disk" in note for note in notes.all] == [True]
    with pytest.raises(InputError, match=r"512 tokens needs 301.0 MB"):
        Engine(model=main_gguf, draft=main_gguf, ctx_size=512)


def test_a_containers_limit_counts(tmp_path):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text("0::/a/b\n")
    (tmp_path / "sys/fs/cgroup/a/b").mkdir(parents=True)
    (tmp_path / "sys/fs/cgroup/a/b/memory.max").write_text("max\n")
    (tmp_path / "sys/fs/cgroup/a/memory.max").write_text("12345\n")
    assert memory.total(tmp_path) == 12345
    (tmp_path / "proc/meminfo").write_text("MemTotal:  200 kB\nMemAvailable:  100 kB\n")
    (tmp_path / "sys/fs/cgroup/a/memory.stat").write_text("anon_thp 7\nanon 2345\nfile 9000\n")
    assert memory.available(tmp_path) == 10000


@pytest.mark.parametrize(
    ("profile", "architecture", "tokenizer"),
    [
        ("smollm2", b"llama", b"smollm"),
        ("llama-3.3-70b", b"llama", b"llama-bpe"),
        ("qwen2.5-coder-7b", b"qwen2", b"qwen2"),
        ("qwen3-8b", b"qwen3", b"qwen2"),
        ("gemma-3-12b", b"gemma3", b"default"),
    ],
)
def test_each_family_gets_the_draft_of_its_profile(profile, architecture, tokenizer):
    header = Header(
        Path(f"{profile}.gguf"), {"general.architecture": architecture, "tokenizer.ggml.pre": tokenizer}
    )
    assert siblings.known_draft(header).eight_bits == resolve(profile, {}).draft


def test_draft_auto_chooses_checks_and_says(hub, tmp_path, main_gguf, draft_gguf, kernels):
    def asked(model):
        done = draftline(
            "run", "Hi", "-m", model, "-md", "auto", "-n", 9, "--draft-max", 2, "--kernels", "off", "--json"
        )
        assert done.returncode == 0
        return done.stderr, '"model": {"drafted"' in done.stdout

    def of_the_family(name, kind):
        return tiny.write_gguf(
            tmp_path / name, kind=kind, edit=lambda writer: writer.add_tokenizer_pre("smollm")
        )

    large, small = of_the_family("large.gguf", "F32"), of_the_family("small.gguf", "Q8_0")
    hub.add(
        SMOL, {"d-Q8_0.gguf": tiny.write_gguf(tmp_path / "o.gguf", vocabulary=["zz", *tiny.tokens()[1:]])}
    )
    said, drafted = asked(unlucky := of_the_family("unlucky.gguf", "F32"))
    assert ("token 0" in said, drafted, hub.downloads()) == (True, False, [])
    hub.add(SMOL, {"draft-Q8_0.gguf": draft_gguf})
    for model, words, used in [
        (main_gguf, "no small sibling", False),
        (small, "not much larger", False),
        (large, f"chose {SMOL}", True),
    ]:
        said, drafted = asked(model)
        assert (said.count(words), "repeated text" in said, drafted) == (1, not used, used)
    hub.requests.clear()
    assert ([asked(model)[1] for model in (large, small, unlucky)], hub.requests) == (
        [True, False, False],
        [],
    )


def test_models_are_listed_and_removed_after_asking(
    hub, own_cache, tmp_path, monkeypatch, main_gguf, draft_gguf
):
    monkeypatch.setenv("DRAFTLINE_KEEP_SAFETENSORS", "1")

    def listed():
        return {row["spec"]: row["bytes"] for row in json_of("models", "list")}

    hub.add("o/m", {"m-Q8_0.gguf": main_gguf, "twin-Q4_0.gguf": main_gguf, "m-F16.gguf": draft_gguf})
    folder = tiny.write_folder(tmp_path / "st")
    hub.add("o/st", {path.name: path for path in folder.iterdir()})
    for name in ("o/m:Q8_0", "o/m:Q4_0", "o/m:F16", "o/st:Q8_0", f"{folder}:Q8_0"):
        json_of("pull", "-m", name)
    specs = [
        "o/m/m-F16.gguf",
        "o/m/m-Q8_0.gguf",
        "o/m/twin-Q4_0.gguf",
        "o/st:Q8_0",
        "o/st:safetensors",
        f"{folder}:Q8_0",
    ]
    assert (set(listed()), listed()[specs[1]]) == (set(specs), main_gguf.stat().st_size)
    assert "in all" in draftline("models", "list").stdout

    assert "Nothing is deleted" in draftline("models", "rm", "o/m", stdin=b"n\n").stderr
    assert "--yes" in draftline("models", "rm", "o/m").stderr
    assert_refused(draftline("models", "rm", main_gguf, "--yes"), "not among")
    assert_refused(draftline("models", "rm", "o/m:Q2_K", "--yes"), "did you mean")
    assert_refused(draftline("models", "rm", tmp_path / "other" / "st", "--yes"), "not among")
    assert set(listed()) == set(specs)
    for name in ("o/m:q8_0", "o/st:safetensors", folder):
        assert draftline("models", "rm", name, stdin=b"y\n").returncode == 0
    assert list(listed()) == [specs[0], specs[2], specs[3]]
    draftline("models", "rm", "o/m", "--yes")
    assert (list(listed()), list((tmp_path / "huggingface/hub/models--o--m/blobs").iterdir())) == (
        [specs[3]],
        [],
    )
    assert list(folder.glob("*.safetensors"))
    assert Path(json_of("pull", "-m", "o/m:Q8_0")["model"]).read_bytes() == main_gguf.read_bytes()


def test_removing_frees_a_shared_blob_and_spares_other_revisions_and_programs(
    hub, own_cache, tmp_path, main_gguf, draft_gguf
):
    from huggingface_hub.utils._shared_blobs import publish_blob_to_shared_store

    hub.add("o/m", {"Q8_0/m.gguf": main_gguf})
    hub.add("o/m", {"Q8_0/m.gguf": draft_gguf}, "v1")
    paths, cache = json_of("pull", "-m", "o/m", "-md", "o/m@v1"), tmp_path / "huggingface/hub"
    blob = Path(paths["model"]).resolve()  # As a download by Xet leaves it.
    publish_blob_to_shared_store(
        blob_path=str(blob), xet_hash="ab" * 32, cache_dir=cache, expected_size=blob.stat().st_size
    )
    stored = blob.resolve()
    (foreign := cache / "models--o--st/snapshots/abc").mkdir(parents=True)
    (foreign / "model.safetensors").write_text("another program's")
    assert [row["spec"].count("@") for row in json_of("models", "list")] == [1, 1]
    assert draftline("models", "rm", "o/m@main:Q8_0", "--yes").returncode == 0
    assert (stored != blob, stored.exists(), Path(paths["draft"]).exists()) == (True, False, True)


def test_the_draft_stays_in_memory_first_and_the_main_model_is_streamed_if_both_do_not_fit(
    kernels, main_gguf, draft_gguf, monkeypatch
):
    streamed, load = [], loader.Weights
    monkeypatch.setattr(
        loader, "Weights", lambda *a, **k: (streamed.append(bool(k["streaming"])), load(*a, **k))[1]
    )
    header = read_model(main_gguf)
    for models in (0.5, 1.5, 2.5):
        room = memory.RESERVE + models * header.weight_bytes + 2 * cache_bytes(header, 512)
        monkeypatch.setattr(memory, "available", lambda room=room: room)
        Engine(model=main_gguf, draft=draft_gguf, ctx_size=512).close()
    assert streamed == [True, True, True, False, False, False]


@pytest.mark.parametrize("four_bits_exist", [True, False])
def test_draft_auto_takes_four_bits_where_they_win_and_finds_them_offline(
    own_cache, tmp_path, main_gguf, draft_gguf, monkeypatch, notes, four_bits_exist
):
    smaller = tmp_path / "four.gguf"
    if four_bits_exist:
        tiny.write_gguf(smaller, kind="Q4_0")
    eight = tmp_path / "eight.gguf"
    eight.symlink_to(draft_gguf)
    main = read_model(tiny.write_gguf(tmp_path / "m.gguf", kind="F32"))
    monkeypatch.setattr(siblings, "known_draft", lambda _: siblings.Sibling(str(eight), str(smaller)))
    monkeypatch.setattr(siblings, "four_bits_win", lambda *_: True)
    chosen = siblings.choose_draft(main, Settings(), notes)
    assert chosen.fetch(notes) == (smaller if four_bits_exist else eight)
    eight.unlink()
    later = siblings.choose_draft(main, Settings(offline=True, threads=7), notes)
    assert (later and later.fetch(notes)) == (smaller if four_bits_exist else None)
