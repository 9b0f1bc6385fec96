"""A sliding window's small cache must give the bits of a whole one."""

import re
from dataclasses import replace

import numpy as np
import pytest

from draftline import Engine
from draftline.backend.layout import Layout
from draftline.backend.windows import WindowedSequences
from draftline.decoding import scheduler
from draftline.models.header import Header, read_model
from draftline.placement.pair import Pair
from draftline.placement.placer import Placer
from draftline.settings.schema import Settings
from tests.rigs import architectures
from tests.rigs.clocks import flat_clock
from tests.rigs.process import draftline
from tests.rigs.slots import Text, cache_of

WINDOW = 256


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, wide = tmp_path_factory.mktemp("windows"), {"attention.sliding_window": WINDOW}
    return [architectures.write(folder / f"{noise}.gguf", "gemma3", noise, wide) for noise in (0, 0.1)]


def text_of(length, seed=0):
    return bytes(np.random.default_rng(seed).integers(97, 123, length).tolist()).decode()


@pytest.mark.parametrize(
    ("name", "window", "windows"), [("gemma3", 16, 3), ("gemma4", 16, 3), ("gemma3", 256, 4)]
)
def test_texts_that_grow_branch_and_go_back_have_the_bits_of_a_whole_cache(
    kernels, tmp_path, name, window, windows
):
    path = architectures.write(tmp_path / "m.gguf", name, 0, {"attention.sliding_window": window})
    small, whole = (
        cache_of(path, kernels, 4096, layout=Layout(8192, windows=windows)),
        cache_of(path, kernels, 8192, threads=1),
    )
    assert isinstance(small.model.slots, WindowedSequences)
    rng, rereads = np.random.default_rng(window), []
    texts = [(Text(small), Text(whole), rng.integers(0, 256, 900).tolist()) for _ in range(2)]
    for turn in range(120):
        ours, theirs, history = texts[turn % 2]
        size = int(rng.choice([0, 3, 12, 100]))
        tokens, parents = (
            rng.permutation(256)[:size].tolist(),
            [int(rng.integers(row + 1)) for row in range(size)],
        )
        first = size // 2  # In two passes, as a draft model reads a tree.
        rows = [
            np.concatenate(
                [
                    one.score(history, 1, tokens[:first], parents[:first]),
                    *([one.grow(tokens[first:], parents[first:])] if size else []),
                ]
            )
            for one in (theirs, ours)
        ]
        assert np.array_equal(*rows), turn
        history += [*tokens[:1], *rng.integers(0, 256, rng.integers(1, 40)).tolist()]
        if rng.random() < 0.1:
            del history[-int(rng.choice([5, 30, 60, 500])) :]
            rereads.append(len(history) - ours.rewind(history) > 40)
    assert {*rereads} == {False, True}
    assert small.model.node_left is None


def two_turns(engine, **options):
    """The first answer is far longer than the window, and the second turn goes back to before it."""
    engine.reset()
    messages, asked = [{"role": "user", "content": text_of(1000)}], {"seed": 3, **options}
    first = engine.generate(messages, max_tokens=600, **asked)
    messages += [{"role": "assistant", "content": "Short."}, {"role": "user", "content": "And?"}]
    return first, engine.generate(messages, max_tokens=30, **asked)


def test_a_chat_gets_the_tokens_of_a_whole_cache_and_does_not_read_its_first_turn_again(kernels, files):
    with Engine(model=files[0], ctx_size=2048, parallel=16, threads=1) as whole:
        assert not whole._pair.main.arithmetic[-1]
        expected = [reply.tokens for reply in two_turns(whole, strategy="off")]
    with Engine(model=files[0], draft=files[1], ctx_size=2048) as engine:
        assert engine._pair.main.most_slots == 1
        flat_clock(engine)
        for options in ({"strategy": "off"}, {"draft_max": 3}, {"strategy": "auto", "draft_max": 10}):
            first, second = two_turns(engine, **options)
            assert [first.tokens, second.tokens] == expected
            assert (second.repeatable, second.cached_tokens >= first.prompt_tokens - 1) == (True, True)


def test_the_prompt_cache_serves_where_the_window_was_saved_whole(kernels, files, monkeypatch):
    def asked(prompt, **options):
        with Engine(model=files[0], ctx_size=2048, threads=1, **options) as engine:
            return engine.generate(prompt, seed=1, max_tokens=20)

    monkeypatch.setattr(scheduler, "_SLOW_SECONDS", 0)
    document = text_of(1800)
    asked(f"{document} Why?")
    asked(f"{document[:70]} So?")  # It is too short to be stored, and must not harm what is.
    near, far = f"{document} And how?", f"{document[:700]} And how?"
    for prompt, least, most in [(near, 1750, 1810), (far, 0, 1), (far, 650, 720)]:
        reply = asked(prompt)
        assert reply.tokens == asked(prompt, prompt_cache=False).tokens
        assert least <= reply.cached_tokens <= most


@pytest.mark.parametrize("name", ["gemma3", "gemma4"])
@pytest.mark.parametrize("types", [("f16", "f16"), ("q8_0", "q4_0")])
def test_the_estimate_is_what_llama_cpp_allocates(tmp_path, kernels, name, types):
    path = architectures.write(tmp_path / "m.gguf", name, 0, {"attention.sliding_window": WINDOW})
    log = draftline(
        "run", "Hi", "-m", path, "-n", 1, "-c", 32768, "-ctk", types[0], "-ctv", types[1], "-v"
    ).stderr
    allocated = sum(map(float, re.findall(r"KV buffer size = +([\d.]+)", log))) * 2**20
    settings = Settings(ctx_size=32768, cache_type_k=types[0], cache_type_v=types[1])
    (placement,) = Placer(settings, 1, 2**40).placements(Pair(read_model(path)))
    assert placement.host_cache == pytest.approx(allocated, abs=2**20 / 100)
    assert f"SWA KV cache, size = {3 * WINDOW} cells" in log


def test_gemma_4_at_32k_needs_little_more_than_in_llama_cpp():
    """The 26B's shape. llama.cpp's own programs take 1.0 GB."""
    slides = [at % 6 < 5 for at in range(30)]
    attention = {"head_count": 16, "head_count_kv": [8 if one else 2 for one in slides]}
    attention |= {"key_length": 512, "value_length": 512, "key_length_swa": 256, "value_length_swa": 256}
    attention |= {"sliding_window": 1024, "sliding_window_pattern": slides}
    metadata = {f"gemma4.attention.{key}": value for key, value in attention.items()}
    header = Header(None, metadata | {"general.architecture": b"gemma4", "gemma4.block_count": 30})
    (placement,) = Placer(Settings(ctx_size=32768), 1, 2**40).placements(Pair(header))
    whole = replace(placement, layout=Layout())
    assert (round(whole.host_cache / 1e9, 1), round(placement.host_cache / 1e9, 1)) == (7.4, 1.1)
