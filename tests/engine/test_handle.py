"""`Engine.submit` and its handle, on tiny models in the real llama.cpp."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import zip_longest

import pytest

from draftline import Engine, InputError, RunError

ASKED = {"seed": 1, "max_tokens": 300}


@pytest.fixture
def gate(engine):
    """The main model makes no pass until it is set."""
    gate, extend = threading.Event(), engine._pair.main.extend
    engine._pair.main.extend = lambda reads: (gate.wait(), extend(reads))[1]
    yield gate
    gate.set()


def test_a_handle_gives_one_answer_however_it_is_read(engine):
    expected = engine.generate("Hi", **ASKED).text
    waited, iterated, awaited, streamed = (engine.submit("Hi", **ASKED) for _ in range(4))

    async def read():
        return (await awaited).text, "".join([text async for text in streamed])

    assert (waited.wait(), waited.done(), waited.result().text) == (True, True, expected)
    assert ("".join(iterated), *asyncio.run(read()), "".join(waited)) == (expected,) * 4


def test_submit_returns_before_any_pass_and_a_timeout_leaves_the_request_running(engine, gate):
    with pytest.raises(InputError):
        engine.submit("Hi", temperature=-1)
    handle = engine.submit("Hi", **ASKED)
    assert (handle.done(), handle.wait(0.01)) == (False, False)
    with pytest.raises(TimeoutError):
        handle.result(0)
    gate.set()
    assert handle.result().generated_tokens == 300


def test_cancelling_from_another_thread_ends_that_request_alone(engine, gate):
    cancelled, other = (engine.submit(prompt, **ASKED) for prompt in ("Hi", "Ho"))
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(list, cancelled)
        cancelled.cancel()
        assert reading.result() == []
    gate.set()
    with pytest.raises(RunError, match="cancelled"):
        cancelled.result()
    assert other.result().tokens == engine.generate("Ho", **ASKED).tokens
    other.cancel()
    assert other.result().generated_tokens == 300


@pytest.mark.parametrize("parallel", [None, 1])
def test_streams_of_one_thread_all_run_to_their_end(main_gguf, kernels, parallel):
    with Engine(model=main_gguf, ctx_size=512, **({"parallel": parallel} if parallel else {})) as engine:
        expected = [engine.generate(prompt, **ASKED).text for prompt in "abc"]
        with ThreadPoolExecutor(1) as pool:
            streams = [*pool.map(lambda prompt: engine.stream(prompt, **ASKED), "abc")]
        pieces = [*zip_longest(*streams, fillvalue="")]
    assert ["".join(one) for one in zip(*pieces, strict=True)] == expected
