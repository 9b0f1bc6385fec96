"""On a GPU, drafted text is plain text, except where two tokens nearly tie."""

from functools import partial

import pytest

from draftline import Engine
from tests.gpu.conftest import MIXED_NEAR_TIE
from tests.rigs import heads
from tests.rigs.clocks import flat_clock

PROMPT = "A prompt that is long enough to be read in a wide pass."
UNFILTERED = {"temperature": 0.9, "top_k": 0, "top_p": 1, "min_p": 0, "seed": 5}
WAYS = {"strategy": "off"}, {"draft_max": 3}, {"strategy": "auto", "draft_max": 14}
ASKED = {"max_tokens": 40, "share_drafts": False}


def two_turns(engine, assert_plain, path, *, temperature=0, **options):
    """The second turn does not repeat what the first wrote, so every cache has to go back."""
    engine.reset()
    messages, replies = [{"role": "user", "content": PROMPT}], []
    for _ in range(2):
        replies.append(reply := engine.generate(messages, temperature=temperature, **ASKED, **options))
        assert_plain(
            path, engine.tokenize(messages), reply.tokens, temperature, reply.seed * bool(temperature)
        )
        messages += [{"role": "assistant", "content": "Other words."}, {"role": "user", "content": "And?"}]
    assert replies[1].cached_tokens > 0
    return replies[0]


def test_the_check_notices_a_token_that_is_no_near_tie(main_gguf, assert_plain):
    with Engine(model=main_gguf) as engine:
        reply, prompt = (
            engine.generate(PROMPT, temperature=0, max_tokens=8, logprobs=5),
            engine.tokenize(PROMPT),
        )
    assert_plain(main_gguf, prompt, reply.tokens)
    with pytest.raises(AssertionError, match="token 7 is not"):
        assert_plain(main_gguf, prompt, [*reply.tokens[:7], reply.logprobs[7]["top"][4]["id"]])


@pytest.mark.parametrize("name", ["llama", "gemma3", "gemma4", "qwen3moe", "qwen35", "lfm2"])
def test_each_kind_of_model_goes_whole_to_the_gpu_and_keeps_its_text(pair_of, assert_plain, name):
    with Engine(**pair_of(name), ctx_size=1024) as engine:
        assert [one.weights.offload.count for one in engine._pair._contexts] == [3, 3]
        flat_clock(engine)
        for options in (*WAYS, WAYS[-1] | UNFILTERED):
            reply = two_turns(engine, assert_plain, pair_of(name)["model"], **options)
            assert options == WAYS[0] or reply.drafted > reply.accepted > 5
            assert (reply.repeatable, reply.kernels) == (False, False)


@pytest.mark.parametrize(
    ("name", "placed"),
    [
        ("llama", {"gpu_layers": 1}),
        ("llama", {"gpu_layers": 2, "gpu_layers_draft": 0}),
        ("llama", {"gpu_layers": 2, "gpu_layers_draft": 2, "kernels": "off"}),
        ("llama", {"cache_type_k": "q8_0", "cache_type_v": "q8_0"}),
        ("qwen3moe", {"n_cpu_moe": 2}),
        ("qwen35", {"gpu_layers": 2}),
    ],
)
def test_so_does_a_model_that_is_partly_on_the_cpu(pair_of, assert_plain, kernels, name, placed):
    assert_plain = partial(assert_plain, near_tie=MIXED_NEAR_TIE)
    with Engine(**pair_of(name), ctx_size=1024, **placed) as engine:
        flat_clock(engine)
        for options in (
            *WAYS,
            {"strategy": "auto", "draft_max": 60},
        ):  # From 32 tokens on, the GPU does it all.
            reply = two_turns(engine, assert_plain, pair_of(name)["model"], **options)
            assert reply.kernels == placed.keys().isdisjoint({"kernels", "cache_type_k"})


@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen35"])
def test_several_requests_share_passes(pair_of, assert_plain, name):
    prompts = [f"{PROMPT} {'Number ' * number}" for number in range(4)]
    with Engine(**pair_of(name), ctx_size=512, parallel=4) as engine:
        flat_clock(engine)
        handles = [
            engine.submit(one, temperature=0, max_tokens=24, draft_max=5, strategy="auto") for one in prompts
        ]
        for prompt, handle in zip(prompts, handles, strict=True):
            assert_plain(pair_of(name)["model"], engine.tokenize(prompt), handle.result().tokens)
        assert max(one.width for one in handles[0].output.tally.passes[1:]) > 6


def test_a_full_cache_leaves_no_room_for_padding(pair_of, assert_plain):
    with Engine(**pair_of("llama"), ctx_size=512) as engine:
        flat_clock(engine)
        reply = engine.generate(prompt := PROMPT * 8, temperature=0, strategy="auto", draft_max=14)
        assert reply.finish_reason == "context"
        assert_plain(pair_of("llama")["model"], engine.tokenize(prompt), reply.tokens)


@pytest.mark.parametrize("kind", heads.KINDS)
def test_heads(tmp_path, assert_plain, kind):
    main, head = heads.pair(tmp_path, kind)
    with Engine(model=main, draft=head, ctx_size=512) as engine:
        flat_clock(engine)
        for options in WAYS:
            reply = two_turns(engine, assert_plain, main, **options)
            assert options == WAYS[0] or reply.drafters["model"]["drafted"]


@pytest.mark.parametrize("name", ["llama", "gemma3", "qwen35"])
def test_the_prompt_cache(pair_of, assert_plain, monkeypatch, name):
    monkeypatch.setattr("draftline.decoding.scheduler._SLOW_SECONDS", 0)
    for question in ("Why?", "And who?"):
        with Engine(**pair_of(name), ctx_size=1024) as engine:
            reply = engine.generate(
                prompt := PROMPT * 12 + question, temperature=0, max_tokens=20, draft_max=3
            )
            assert_plain(pair_of(name)["model"], engine.tokenize(prompt), reply.tokens)
    assert reply.cached_tokens >= 480
