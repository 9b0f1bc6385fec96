"""Adapters, the cache's format, and what a GGUF says about sampling."""

import json

import gguf
import numpy as np
import pytest

from draftline import Engine, InputError
from draftline.batch import fingerprint
from draftline.decoding import scheduler
from draftline.settings.resolve import resolve
from tests.rigs import tiny
from tests.rigs.process import assert_refused, draftline, json_of

ASKED = {"seed": 1, "max_tokens": 30}
ADAPTED, RANK = ("blk.0.attn_v.weight", "blk.1.ffn_down.weight"), 8


def factors(name, seed):
    (rows, columns), rng = (
        next(w.shape for n, _, w in tiny.weights() if n == name),
        np.random.default_rng(seed),
    )
    return [(rng.standard_normal(shape) / 8).astype(np.float16) for shape in ((RANK, columns), (rows, RANK))]


def write_adapter(path, seed=0, architecture="llama", names=ADAPTED, renamed=str):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", RANK)
    for name in names:
        for part, values in zip("ab", factors(name, seed), strict=True):
            writer.add_tensor(f"{renamed(name)}.lora_{part}", values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def scores(model, **options):
    with Engine(model=model, **options) as engine:
        reply = engine.generate("Hello", temperature=0, max_tokens=1, logprobs=100)
    return {one["id"]: one["logprob"] for one in reply.logprobs[0]["top"]}


def distance(first, second):
    return max(abs(first[token] - second[token]) for token in first.keys() & second.keys())


@pytest.mark.parametrize("where", ["ours", "stock", "worker"])
def test_adapters_give_the_scores_of_merged_weights(kernels, tmp_path, monkeypatch, worker, where):
    base, plain = tiny.write_gguf(tmp_path / "base.gguf", kind="F32"), list(tiny.weights())
    products = {
        name: sum(np.float32(b) @ np.float32(a) for a, b in (factors(name, s) for s in (0, 1)))
        for name in ADAPTED
    }
    lora = [write_adapter(tmp_path / f"{seed}.gguf", seed) for seed in (0, 1)]
    monkeypatch.setattr(tiny, "weights", lambda *_: [(n, h, w + products.get(n, 0)) for n, h, w in plain])
    merged = scores(tiny.write_gguf(tmp_path / "merged.gguf", kind="F32"))
    options = {"ours": {}, "stock": {"kernels": "off"}, "worker": {"rpc": worker.address, "gpu_layers": 2}}[
        where
    ]
    assert distance(scores(base, lora=lora, **options), merged) < 0.05 < 1 < distance(scores(base), merged)


def test_an_adapter_keeps_the_text_repeatable_and_has_a_prompt_cache_of_its_own(
    kernels, main_gguf, draft_gguf, tmp_path, monkeypatch
):
    def asked(**options):
        with Engine(model=main_gguf, draft=draft_gguf, **options) as engine:
            return engine.generate("A long prompt. " * 20, **ASKED)

    monkeypatch.setattr(scheduler, "_SLOW_SECONDS", 0)
    lora, without = write_adapter(tmp_path / "a.gguf"), asked()
    plain, drafted = asked(lora=lora, strategy="off"), asked(lora=lora, draft_max=5)
    assert without.tokens != plain.tokens == drafted.tokens
    assert (drafted.repeatable, plain.cached_tokens, drafted.cached_tokens > 200) == (True, 0, True)


def test_a_wrong_adapter_is_explained(main_gguf, tmp_path):
    (tmp_path / "a.safetensors").touch()
    for path, words in [
        (tmp_path / "absent.gguf", "cannot be read"),
        (tmp_path / "a.safetensors", "convert"),
        (main_gguf, "not a LoRA adapter"),
        (write_adapter(tmp_path / "q.gguf", architecture="qwen2"), "adapter for qwen2"),
        (
            write_adapter(tmp_path / "s.gguf", renamed=lambda name: name.replace("attn_v", "attn_q")),
            "does not suit",
        ),
    ]:
        assert_refused(draftline("run", "Hi", "-m", main_gguf, "--lora", path), path.name, words)


def test_a_profile_finds_its_adapter_beside_it_and_a_batch_knows_it_by_its_content(tmp_path):
    def made_with(**options):
        return fingerprint.of_settings(resolve(tmp_path / "p.toml", options))

    (tmp_path / "p.toml").write_text('model = "o/m"\nlora = "a.gguf"\n')
    write_adapter(tmp_path / "a.gguf")
    same = [
        made_with(),
        made_with(lora=write_adapter(tmp_path / "b.gguf"), rpc="a:1", tensor_split=1, top_k=40),
    ]
    others = [
        made_with(lora=write_adapter(tmp_path / "c.gguf", 1)),
        made_with(lora=""),
        made_with(cache_type_k="q8_0"),
    ]
    assert (len({*same}), len({*same, *others})) == (1, 4)


@pytest.mark.parametrize(
    ("keys", "values", "most"), [("q8_0", "q8_0", 0.3), ("bf16", "f16", 0.3), ("f16", "q4_0", 2)]
)
def test_another_format_of_cache_is_near_and_repeatable_only_in_q8_0(kernels, tmp_path, keys, values, most):
    path = tiny.write_gguf(tmp_path / "m.gguf", kind="F32")  # So that the cache is all that rounds.
    assert 0 < distance(scores(path), scores(path, cache_type_k=keys, cache_type_v=values)) < most
    options = ("-m", path, "-ctk", keys, "-ctv", values)
    reply = json_of("run", "Hi", "-n", 2, *options)
    assert (reply["kernels"], reply["repeatable"]) == (True, keys == "q8_0")
    assert ("llama.cpp runs" in json_of("check", *options)["checks"][-1]["reason"]) != reply["repeatable"]


def test_a_cache_that_the_heads_do_not_divide_into_is_refused(tmp_path):
    def narrow(writer):
        writer.add_head_count(4 * tiny.HEADS)
        writer.add_head_count_kv(4 * tiny.KV_HEADS)

    with pytest.raises(InputError, match="drop -ctk"):
        Engine(model=tiny.write_gguf(tmp_path / "m.gguf", edit=narrow), cache_type_k="q8_0")


@pytest.fixture(scope="module")
def opinionated(tmp_path_factory):
    def edit(writer):
        writer.add_float32("general.sampling.temp", 1.7)
        writer.add_int32("general.sampling.top_k", -1)
        writer.add_float32("general.sampling.min_p", 0.01)
        writer.add_float32("general.sampling.top_p", 7.0)

    return tiny.write_gguf(tmp_path_factory.mktemp("opinionated") / "m.gguf", edit=edit)


def test_a_files_sampling_settings_are_defaults_below_a_profiles(kernels, main_gguf, opinionated, tmp_path):
    def tokens(model, profile=None, **options):
        with Engine(profile, model=model) as engine:
            return engine.generate("Hi", **ASKED, **options).tokens

    (profile := tmp_path / "p.toml").write_text("temperature = 0.8\n")
    own = {"temperature": 1.7, "top_k": 0, "min_p": 0.01}
    assert tokens(opinionated) == tokens(main_gguf, **own) != tokens(main_gguf)
    assert tokens(opinionated, profile) == tokens(main_gguf, top_k=0, min_p=0.01) != tokens(opinionated)


def test_a_chat_shows_them_and_keeps_what_was_chosen_over_them(kernels, opinionated, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    done = draftline("chat", "-m", opinionated, "-n", 2, stdin=b"/set temp\n/set temp 0.8\nHi\n")
    later = draftline("chat", "--continue", stdin=b"/set temp\n/set temp default\n")
    shown = [
        line
        for one in (done, later)
        for line in (one.stdout + one.stderr).splitlines()
        if "temperature" in line
    ]
    assert shown == [f"temperature = {value}" for value in (1.7, 0.8, 0.8, 1.7)]
    assert "top-k" not in json.loads(next(tmp_path.glob("draftline/chats/*")).read_text())["settings"]


def test_suppressed_tokens_are_never_written(engine, draft_gguf, tmp_path):
    banned = sorted({*engine.generate("Hi", **ASKED).tokens})
    path = tiny.write_gguf(
        tmp_path / "m.gguf", edit=lambda w: w.add_array("tokenizer.ggml.suppress_tokens", banned)
    )
    with Engine(model=path, draft=draft_gguf) as strict:
        replies = [strict.generate("Hi", **ASKED, draft_max=most) for most in (0, 4)]
    assert replies[0].tokens == replies[1].tokens
    assert not {*banned} & {*replies[0].tokens}


def test_a_batch_goes_on_with_the_sampling_that_it_began_with(kernels, opinionated, tmp_path):
    def batch(rows, name, *options):
        (prompts := tmp_path / "p.txt").write_text("Hi\n" * rows)
        done = draftline(
            "batch", prompts, "-m", opinionated, "-n", 20, "--seed", 1, "-o", tmp_path / name, *options
        )
        return done.returncode, [
            json.loads(line)["tokens"] for line in (tmp_path / name).read_text().splitlines()
        ]

    usual = ("--temp", 0.8, "--top-k", 40, "--min-p", 0.05)  # As the first release had it, with no flags.
    (_, (old,)), (_, (new,)) = batch(1, "old.jsonl", *usual), batch(1, "new.jsonl")
    assert old != new
    assert (batch(2, "old.jsonl"), batch(2, "new.jsonl")) == ((0, [old, old]), (0, [new, new]))
    assert batch(3, "new.jsonl", *usual) == (2, [new, new])
