"""How much of an agent's prompts comes from the cache, with real templates and each kind of model."""

import pytest

from draftline import Engine, Reporter
from draftline.decoding.slot import shared_length
from draftline.settings.resolve import resolve
from lab.agent import requests
from tests.rigs import architectures
from tests.rigs.agents import MODELS, options_for


@pytest.mark.parametrize(("architecture", "template"), MODELS)
def test_what_an_earlier_request_held_is_not_read_again(
    llama_source, kernels, tmp_path, architecture, template
):
    options = options_for(llama_source, tmp_path, architecture, template)
    prompts, held, reused, answers = [], 0, 0, {}
    with Engine.from_settings(resolve(None, options), Reporter(), batch_size=8) as engine:
        for at, (messages, tools) in enumerate(requests(words=16)):
            prompt = engine.tokenize(messages, tools=tools, think=True)
            reply = engine.generate(messages, tools=tools, think=True, logprobs=0)
            held += (most := max((shared_length(prompt, other) for other in prompts), default=0))
            reused += min(reply.cached_tokens, most)
            prompts.append(prompt)
            answers[at] = messages, tools, reply
        for at in (2, 10, 15, 27):
            engine.reset()
            messages, tools, reply = answers[at]
            anew = engine.generate(messages, tools=tools, think=True, logprobs=0)
            assert reply.logprobs[0]["logprob"] == pytest.approx(anew.logprobs[0]["logprob"], abs=0.01)
    assert reused / held >= 0.95


@pytest.mark.parametrize("architecture", ["mamba", "lfm2"])
@pytest.mark.parametrize("spare_bytes", [150_000, 2**30])
def test_parked_conversations_go_on_with_the_same_tokens(
    kernels, tmp_path, monkeypatch, architecture, spare_bytes
):
    """With little memory, some are given up. The draft is often wrong, so answers roll back too."""
    monkeypatch.setattr("draftline.placement.placer._MOST_PARKED", spare_bytes)
    main, draft = (architectures.write(tmp_path / f"{n}.gguf", architecture, noise=n) for n in (0, 0.1))
    options = {
        "model": main,
        "ctx_size": 2048,
        "threads": 1,
        "prompt_cache": False,
        "seed": 1,
        "max_tokens": 12,
    }
    chats = [[{"role": "system", "content": "Be brief. " * 20 + name * 40}] for name in "abc"]
    settings, reused = resolve(None, options | {"draft": draft, "draft_max": 3}), []
    with Engine.from_settings(settings, Reporter(), batch_size=2) as engine, Engine(**options) as plain:
        for turn in range(12):
            chat = chats[turn % 3]
            del chat[3 if turn == 9 else len(chat) :]
            chat.append({"role": "user", "content": f"Question {turn}, which is long enough to be a prompt."})
            plain.reset()
            reply = engine.generate(chat)
            assert reply.tokens == plain.generate(chat, strategy="off").tokens
            chat.append({"role": "assistant", "content": "Yes."})
            for side in range(9 * (turn == 5)):
                engine.generate(f"{side} short", max_tokens=1)
            reused.append(reply.cached_tokens > 250)
    assert all(reused[3:]) == (spare_bytes == 2**30)
