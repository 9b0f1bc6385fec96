"""Requests that share passes, on scripted models."""

import gc
import multiprocessing
import weakref
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from draftline import RunError
from draftline.decoding.sampler import Sampler
from tests.rigs.scripted import Rig, ScriptedModel, by_hand, chaotic, nearly

MAIN = chaotic()
DOCUMENTS = np.random.default_rng(0).integers(0, 256, (4, 300)).tolist()
REQUEST = st.tuples(
    st.integers(0, 2),  # Its document,
    st.integers(0, 90),  # how much of that it has,
    st.integers(1, 60),  # and the length of its answer.
    st.sampled_from([{"strategy": "auto"}, {"strategy": "off"}, {"strategy": "fixed", "draft_max": 5}]),
    st.integers(0, 3),  # The steps before the next arrives.
    st.none() | st.integers(0, 20),  # The steps before it is cancelled.
)


def rig_of(parallel, context_size=512, cells=0, slope=0.01):
    sizes = {"context_size": context_size, "cells": cells}
    main = ScriptedModel(MAIN, cost=lambda width: 1 + slope * width, **sizes)
    return Rig(main, ScriptedModel(nearly(MAIN), cost=lambda width: 0.02, **sizes), parallel=parallel)


@settings(max_examples=40)
@given(
    st.lists(REQUEST, min_size=2, max_size=16), st.sampled_from([1, 3, 16]), st.sampled_from([0, 250, 2000])
)
def test_every_request_has_the_tokens_that_it_has_alone(requests, parallel, cells):
    rig, expected, cancellations, steps = rig_of(parallel, 128, cells), {}, {}, 0
    waiting = list(enumerate(requests))
    arrives_at = 0
    while waiting or rig.scheduler.has_work:
        while waiting and steps >= arrives_at:
            seed, (document, length, n, drafting, gap, lifetime) = waiting.pop()
            prompt, sampler = [*DOCUMENTS[document][:length], seed], Sampler(seed=seed, temperature=seed % 2)
            answer, arrives_at = rig.queue(prompt, n=n, sampler=sampler, **drafting), steps + gap
            if lifetime is None:
                expected[answer] = by_hand(MAIN, min(n, 128 - len(prompt)), sampler, prompt)
            else:
                cancellations[answer] = steps + lifetime
        for answer, at in cancellations.items():
            answer.job.cancelled = at <= steps
        rig.scheduler.step()
        steps += 1
    assert [answer.result().tokens for answer in expected] == [*expected.values()]
    assert max(rig.main.batch_sizes, default=0) <= parallel
    assert rig.scheduler.cache.room == rig.main.cells


def test_a_full_cache_makes_requests_wait_and_each_still_gets_its_whole_context():
    rig = rig_of(4, cells=600)
    answers = [rig.queue([at], n=None, strategy="auto", draft_max=3) for at in range(4)]
    rig.run()
    assert [answer.result().tokens for answer in answers] == [
        by_hand(MAIN, 511, prompt=[at]) for at in range(4)
    ]
    assert (max(rig.main.batch_sizes), rig.main.batch_sizes[-1]) == (4, 1)


@pytest.mark.parametrize("parallel", [1, 3, 16])
def test_a_shared_prefix_is_read_once_in_whatever_order_the_requests_come(parallel):
    """The cache has room for only one of the four documents at a time."""
    rig = rig_of(parallel)
    prompts = [[*DOCUMENTS[at % 4], at] for at in range(20)]
    answers = [rig.queue(prompt, n=3, strategy="auto") for prompt in prompts]
    rig.run()
    replies = [answer.result() for answer in answers]
    assert [reply.tokens for reply in replies] == [by_hand(MAIN, 3, prompt=prompt) for prompt in prompts]
    assert sum(reply.prompt_tokens - reply.cached_tokens for reply in replies) == 4 * 300 + 20
    assert sum(rig.draft.widths) < 5 * 300 + 20 * 30


def queue_for(rig, owner, prompt):
    answer = rig.answer(prompt, n=4)
    answer.job.owner = owner
    rig.scheduler.submit(answer.job)
    return answer


@pytest.mark.parametrize("parallel", [1, 4])
def test_both_models_read_a_prefix_once_for_each_owner(parallel):
    rig = rig_of(parallel, cells=2000)
    answers = [queue_for(rig, owner, DOCUMENTS[0]) for owner in ("ann", "bob", "", "bob")]
    rig.run()
    assert [answer.result().cached_tokens for answer in answers] == [0, 0, 0, 299]
    assert 900 < sum(rig.draft.widths) < 1000


def test_a_request_does_not_wait_for_another_owners_prefix():
    def widths(document):
        rig = rig_of(2, cells=2000)
        queue_for(rig, "ann", DOCUMENTS[0][:140])
        queue_for(rig, "bob", document[:140])
        rig.main.chunk_size = 512
        rig.scheduler.step()
        return rig.main.widths

    assert widths(DOCUMENTS[0]) == widths(DOCUMENTS[1]) == [280]


def test_another_owners_prefix_gives_no_room_and_no_earlier_turn():
    rig = rig_of(2, cells=512)
    first, older, same = (
        queue_for(rig, owner, DOCUMENTS[at]) for owner, at in (("ann", 0), ("bob", 1), ("bob", 0))
    )
    rig.run()
    assert first.tally.last_token <= older.tally.started < same.tally.started
    assert max(rig.main.batch_sizes) == 1


def test_a_long_prompt_is_read_in_chunks_beside_the_writing_of_others():
    rig = rig_of(2, 2048)
    writer = rig.queue(n=100, strategy="off")
    rig.scheduler.step()
    reader = rig.queue(DOCUMENTS[0] * 3, n=1, strategy="off")
    while not reader.has_ended:
        rig.scheduler.step()
    assert len(writer.tally.passes) == len(rig.main.widths) > 10
    assert max(rig.main.widths) < 128


def test_a_request_that_is_not_read_pauses_and_gives_up_its_place():
    rig = rig_of(1)
    (unread := rig.queue(n=400)).most_unread = 64
    rig.run()
    assert 30 < len(unread.job.history) < 200
    other = rig.queue([7])
    rig.run()
    assert other.result().tokens == by_hand(MAIN, prompt=[7])
    unread.most_unread = None
    rig.run()
    assert unread.result().tokens == by_hand(MAIN, 400)


def test_one_requests_error_is_not_the_others():
    def failing(row, sampler):
        raise RunError("a dead end")

    rig = rig_of(2)
    good, bad = rig.queue(), rig.queue([5], rule=failing)
    rig.run()
    assert good.result().tokens == by_hand(MAIN)
    with pytest.raises(RunError, match="a dead end"):
        bad.result()


def test_a_fixed_chain_keeps_its_length_in_a_batch():
    """Under the rejection rule, the text depends on it."""
    asked = [
        {"prompt": [at], "sampler": Sampler(seed=at, temperature=1), "accept": "rejection", "draft_max": 20}
        for at in range(16)
    ]
    rig = rig_of(16, cells=4000)
    answers = [rig.queue(**options) for options in asked]
    rig.run()
    assert [answer.result().tokens for answer in answers] == [
        rig_of(1).reply(**options).tokens for options in asked
    ]
    assert max(rig.main.batch_sizes) == 256 // 21


def test_a_finished_request_is_freed_without_the_garbage_collector():
    """It runs in a new process, as garbage from other tests' threads and finalizers would count too."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(left_by_a_request).result() == ([None, None], 0)


def left_by_a_request():
    rig = rig_of(2)
    gc.collect()
    gc.disable()
    answer = rig.queue(DOCUMENTS[0], strategy="auto")
    rig.run()
    left = [weakref.ref(one) for one in (answer, answer.job)]
    del answer
    return [one() and repr(one()) for one in left], gc.collect()
