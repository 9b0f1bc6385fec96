"""Requests that share the passes of a recurrent or hybrid model, in the real llama.cpp."""

import random
import threading
from contextlib import ExitStack, closing

import numpy as np
import pytest

from draftline import Engine
from draftline.backend.context import Context
from draftline.backend.layout import Layout
from draftline.backend.library import AbortFlag
from draftline.backend.solo import Solo
from draftline.backend.weights import Weights
from draftline.decoding.kv_cache import KvCache
from draftline.decoding.model import AbortedError
from draftline.reporting import Reporter
from draftline.settings.resolve import resolve
from tests.rigs import architectures
from tests.rigs.architectures import RECURRENT
from tests.rigs.clocks import flat_clock

OPTIONS = {"ctx_size": 1024, "threads": 2, "prompt_cache": False}
OPENING = "The same start for all, which is worth sharing. " * 4


@pytest.fixture(scope="module", params=RECURRENT)
def pair(request, tmp_path_factory, kernels):
    folder = tmp_path_factory.mktemp(request.param)
    return [architectures.write(folder / f"{noise}.gguf", request.param, noise) for noise in (0, 0.1)]


@pytest.fixture
def batches(monkeypatch):
    """The reads of each batch that the main model has run."""

    def watched(context, reads):
        if context.weights.path.name == "0.gguf":
            seen.append(reads)
        decode(context, reads)

    seen, decode = [], Context._decode
    monkeypatch.setattr(Context, "_decode", watched)
    return seen


def all_at_once(engine, asked):
    """No pass ends until every request has been submitted."""
    submitted = threading.Event()
    engine._pair.scheduler.cache.after_pass = lambda _: submitted.wait()
    handles = [engine.submit(prompt, **options) for prompt, options in asked]
    submitted.set()
    return [handle.result() for handle in handles]


def bits(reply):
    return reply.tokens, [one["logprob"] for one in reply.logprobs]


@pytest.mark.parametrize(
    "drafts", [{"strategy": "off"}, {"draft_max": 3}, {"draft_max": 12}, {"strategy": "auto"}]
)
def test_each_gets_the_bits_that_it_gets_alone(pair, batches, drafts):
    asked = [
        (OPENING + f"Question {n}?" * (n + 1), {"seed": n, "max_tokens": 30 + 3 * n, "logprobs": 0})
        for n in range(6)
    ]
    with Engine(model=pair[0], strategy="off", **OPTIONS) as alone:
        expected = [bits(alone.generate(prompt, **options)) for prompt, options in asked]
    batches.clear()
    with Engine(model=pair[0], draft=pair[1], parallel=4, **OPTIONS | {"ctx_size": 2048}) as engine:
        flat_clock(engine)
        replies = all_at_once(engine, [(prompt, options | drafts) for prompt, options in asked])
        snapshots = engine._pair.main.longest_shared_draft
    assert [bits(reply) for reply in replies] == expected
    assert all(reply.repeatable for reply in replies)
    # Without snapshots, only reads that happen to be equally long share a pass.
    assert max(map(len, batches)) >= (4 if drafts.get("draft_max", 0) <= snapshots else 2)
    assert all(reply.cached_tokens >= 96 for reply in replies[1:])
    if drafts == {"strategy": "auto"} and snapshots:
        assert any(read.padding for batch in batches for read in batch)


@pytest.mark.parametrize("seed", range(3))
def test_conversations_that_come_go_and_are_cancelled_keep_their_bits(pair, seed):
    """There are more of them than the context has sequences or cells for, so some are parked."""
    rng, asked = random.Random(seed), {"seed": 1, "max_tokens": 16, "logprobs": 0}
    chats = [[{"role": "system", "content": OPENING + name * rng.randrange(80)}] for name in "abcde"]
    settings = resolve(None, OPTIONS | {"model": pair[0], "draft": pair[1]})
    with ExitStack() as stack:
        engine = stack.enter_context(Engine.from_settings(settings, Reporter(), batch_size=3))
        alone, reused = stack.enter_context(Engine(model=pair[0], strategy="off", **OPTIONS)), []
        flat_clock(engine)
        for turn in range(7):
            chosen = rng.sample(chats, rng.randint(1, 4))
            for chat in chosen:
                del chat[rng.choice([3, 5, 5]) :]
                chat.append({"role": "user", "content": f"Question {turn}, long enough to be a prompt."})
            handles = [engine.submit(chat, draft_max=rng.choice([0, 2, 5, 11]), **asked) for chat in chosen]
            dropped = engine.submit(OPENING * 3, max_tokens=200)
            replies = [handle.result() for handle in handles]
            dropped.cancel()
            for chat, reply in zip(chosen, replies, strict=True):
                alone.reset()
                assert bits(reply) == bits(alone.generate(chat, **asked))
                chat.append({"role": "assistant", "content": "Yes."})
                reused.append(reply.cached_tokens)
    assert sum(reused) > 100 * len(reused)


@pytest.mark.parametrize("is_closed", [False, True])
def test_a_pass_that_is_aborted_spoils_no_other_text(pair, kernels, is_closed):
    """To run the first and the third together, llama.cpp sets out to swap the last two states."""

    def scored(*numbers):
        return cache.run([slots[n].scoring(texts[n], 1) for n in numbers])[0].copy()

    abort, texts = AbortFlag(), np.random.default_rng(0).integers(0, 256, (3, 60)).tolist()
    with closing(Weights(pair[0], kernels=kernels)) as weights:
        cache = KvCache(
            Context(weights, context_size=512, threads=1, layout=Layout(sequences=3), abort=abort)
        )
        slots = [cache.acquire([]) for _ in texts]
        for n, text in enumerate(texts):
            scored(n)
            text.append(1)
        if is_closed:
            slots[1].rewind([])
        abort.set(True)
        with pytest.raises(AbortedError):
            scored(0, 2)
        abort.set(False)
        alone = Solo(Context(weights, context_size=512, threads=1))
        assert np.array_equal(scored(1), alone.extend(texts[1], 0, 1))


def test_a_system_prompt_is_read_once_however_many_conversations_come_at_once(pair):
    def chat(n):
        return [
            {"role": "system", "content": OPENING * 2},
            {"role": "user", "content": f"{n} asks this. " * 16},
        ]

    settings = resolve(None, OPTIONS | {"model": pair[0], "strategy": "off", "ctx_size": 4096})
    with Engine.from_settings(settings, Reporter(), batch_size=3) as engine:
        replies = all_at_once(engine, [(chat(n), {"max_tokens": 4}) for n in range(14)])
    assert min(reply.cached_tokens for reply in replies[1:]) >= 256
