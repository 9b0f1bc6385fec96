"""One engine for many threads, tasks and processes, on tiny models in the real llama.cpp."""

import asyncio
import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest

from draftline import Engine, RunError
from tests.rigs import architectures
from tests.rigs.clocks import counted_clock
from tests.rigs.process import draftline

DRAFTING = [{}, {}, {"strategy": "off"}, {"draft_max": 4}]


def requests(count, rng):
    starts = ["", "A long start that several of the requests have in common. " * 3, "Another start. " * 4]
    return [
        (
            f"{rng.choice(starts)}{'x' * rng.integers(40)}{at}",
            {"seed": at, "temperature": at % 2, "max_tokens": int(rng.integers(1, 36))},
        )
        for at in range(count)
    ]


def batch_sizes_of(engine):
    """Gets the number of requests in each pass of the main model."""
    batch_sizes, extend = [], engine._pair.main.extend
    engine._pair.main.extend = lambda reads: (batch_sizes.append(len(reads)), extend(reads))[1]
    return batch_sizes


@pytest.mark.parametrize("parallel", [1, 3, 16])
@pytest.mark.parametrize(
    ("main", "draft"), [("llama", "llama"), ("gemma3", "gemma3"), ("llama", "lfm2"), ("lfm2", "llama")]
)
def test_every_request_has_the_tokens_that_it_has_alone(kernels, tmp_path, main, draft, parallel):
    """They arrive at random, and a quarter are cancelled at random."""
    pair = {
        role: architectures.write(tmp_path / f"{role}.gguf", name, noise)
        for role, name, noise in [("model", main, 0), ("draft", draft, 0.1)]
    }
    rng = np.random.default_rng(parallel)
    asked = requests(20, rng)
    with Engine(**pair, strategy="off", ctx_size=512) as plain:
        alone = [(plain.reset(), plain.generate(prompt, **options).tokens)[1] for prompt, options in asked]
    with Engine(**pair, parallel=parallel, ctx_size=512) as engine:
        counted_clock(engine, lambda width: 1 + width / 100)
        batch_sizes, runtime, answers, kept = batch_sizes_of(engine), engine._pair, [], []
        # The steps are taken here, not by the engine's thread, so that a seed gives one schedule.
        runtime.loop.close()
        for prompt, options in asked:
            answers.append(engine._prepare(prompt, options | DRAFTING[rng.integers(4)]))
            runtime.scheduler.submit(answers[-1].job)
            for _ in range(rng.integers(3)):
                runtime.scheduler.step()
            if rng.random() < 0.25:
                answers[rng.integers(len(answers))].job.cancelled = True
        while runtime.scheduler.has_work:
            runtime.scheduler.step()
        kept = [at for at, answer in enumerate(answers) if not answer.job.cancelled]
        assert [answers[at].outcome.tokens for at in kept] == [alone[at] for at in kept]
    assert min(parallel, 5) <= max(batch_sizes) <= parallel


def test_threads_get_their_own_answers_and_share_passes(engine):
    asked = [
        (prompt, options | {"max_tokens": 60}) for prompt, options in requests(24, np.random.default_rng(0))
    ]
    alone = [engine.generate(prompt, **options).text for prompt, options in asked]
    batch_sizes = batch_sizes_of(engine)
    with ThreadPoolExecutor(8) as threads:
        together = list(threads.map(lambda one: "".join(engine.stream(one[0], **one[1])), asked))
    assert (together, max(batch_sizes) > 1) == (alone, True)


def test_another_threads_request_does_not_cut_off_a_stream(engine):
    expected = engine.generate("Hi", seed=1, max_tokens=300).text
    stream = engine.stream("Hi", seed=1, max_tokens=300)
    first = next(stream)
    with ThreadPoolExecutor(1) as other:
        other.submit(engine.generate, "Other", max_tokens=5).result()
    assert first + "".join(stream) == expected


def test_closing_ends_the_requests_of_other_threads(engine):
    started = threading.Event()

    def read():
        for _ in engine.stream("Hi", seed=1):
            started.set()
            closed.wait()

    closed = threading.Event()
    with ThreadPoolExecutor(1) as other:
        reading = other.submit(read)
        started.wait()
        engine.close()
        closed.set()
        with pytest.raises(RunError, match="closing"):
            reading.result()


def test_a_stream_that_is_dropped_leaves_no_request_behind(engine):
    with ThreadPoolExecutor(1) as other:
        other.submit(lambda: list(islice(engine.stream("Hi", seed=1), 2))).result()
    gc.collect()
    engine.reset()
    assert engine._pair.scheduler.jobs == []


def test_tasks_get_their_own_answers_and_cut_off_no_other(engine):
    asked = requests(12, np.random.default_rng(1))
    alone = [engine.generate(prompt, **options) for prompt, options in asked]

    async def streamed(prompt, options):
        stream = engine.astream(prompt, **options)
        assert "".join([text async for text in stream]) == stream.reply.text
        return stream.reply

    async def together():
        return await asyncio.gather(
            *(streamed(*one) for one in asked[:6]), *(engine.agenerate(p, **o) for p, o in asked[6:])
        )

    assert [reply.tokens for reply in asyncio.run(together())] == [reply.tokens for reply in alone]


@pytest.mark.parametrize("way", ["agenerate", "to_thread"])
def test_a_request_that_times_out_does_not_disturb_the_next(engine, way):
    expected, timed_out = engine.generate("Next", seed=1, max_tokens=20).tokens, threading.Event()
    extend, passes = engine._pair.main.extend, []
    engine._pair.main.extend = lambda reads: (timed_out.wait(), passes.append(reads), extend(reads))[2]

    def start(prompt, count):
        options = {"seed": 1, "max_tokens": count, "strategy": "off"}
        return (
            engine.agenerate(prompt, **options)
            if way == "agenerate"
            else asyncio.to_thread(engine.generate, prompt, **options)
        )

    async def one_after_the_other():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(start("Slow", 300), 0.3)
        timed_out.set()
        return await start("Next", 20)

    assert asyncio.run(one_after_the_other()).tokens == expected
    assert way == "to_thread" or len(passes) <= 21


FORKING = """
import multiprocessing, sys
from draftline import Engine, RunError

def inherited(seed):
    try:
        return engine.generate("Hi", seed=seed, max_tokens=20).tokens
    except RunError as error:
        return str(error)

def own(seed):
    with Engine(model=sys.argv[1], threads=2) as new:
        return new.generate("Hi", seed=seed, max_tokens=20).tokens

engine = Engine(model=sys.argv[1], threads=2)
expected = [inherited(seed) for seed in range(2)]
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.map(inherited, range(2)) == pool.map(own, range(2)) == expected)
gate = multiprocessing.Event()
extend = engine._pair.main.extend
engine._pair.main.extend = lambda reads: (gate.wait(), extend(reads))[1]
busy = engine.submit("Hi", **{"seed": 0, "max_tokens": 20})
with multiprocessing.get_context("fork").Pool(1) as pool:
    print(pool.apply(inherited, [0]))
gate.set()
print(busy.result().tokens == expected[0])
"""


def test_a_forked_process_works_or_is_told_at_once_why_not(main_gguf, kernels):
    done = draftline("-W", "ignore", "-c", FORKING, main_gguf, program=[sys.executable])
    busy = "This process was forked while the engine was busy: make a new Engine in it."
    assert (done.stdout.splitlines(), done.stderr) == (["True", busy, "True"], "")


INTERRUPTED = """
import faulthandler, random, signal, sys
from draftline import Engine

def interrupt(*_):
    if armed:
        raise KeyboardInterrupt

faulthandler.dump_traceback_later(200, exit=True)
signal.signal(signal.SIGALRM, interrupt)
rng, armed, asked = random.Random(0), False, {"seed": 1, "max_tokens": 3, "raw": True}
with Engine(model=sys.argv[1], threads=1) as engine:
    expected = engine.generate("Hi", **asked).tokens
    for _ in range(int(sys.argv[2])):
        stream = engine.stream("Hi", **asked)
        try:
            armed = True
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-6, 2e-3))
            list(stream)
            armed = False
        except KeyboardInterrupt:
            armed = False
    print(engine.generate("Hi", **asked).tokens == expected)
"""


def test_ctrl_c_at_any_moment_never_leaves_the_engine_stuck(main_gguf, kernels):
    done = draftline("-c", INTERRUPTED, main_gguf, 3000, program=[sys.executable])
    assert (done.returncode, done.stdout) == (0, "True\n"), done.stderr
