"""`auto` against `off`, and against itself after bad timings, on scripted models and a fake clock."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from draftline.commands.terminal.answer import summary
from draftline.drafting.planner_state import Priors
from draftline.placement.format_costs import WIDTHS
from tests.rigs.scripted import Rig, ScriptedModel, by_hand, chaotic, digest

SIZES = {"vocab_size": 500, "context_size": 8192}


def main(history):
    """Only the last tokens count, so a draft that has read only the end of the prompt can guess it."""
    return chaotic(size=500)(history[-4:])


def right(share):
    def script(history):
        if digest(history[-4:]) % 100 < 100 * share:
            return 3 * main(history)
        return chaotic(9, 500)(history[-4:])

    return script


def cpu(width):
    """Four tokens cost as much as one, and a prompt is read eight times as fast as an answer is written."""
    return max(1, 0.5 + width / 8)


def rig_of(share=0.75, step=0.12, errors=(1, 1)):
    """A new process. The machine's stored timings of the two formats are off by the factors `errors`."""
    draft = ScriptedModel(right(share), cost=lambda width: step * cpu(width), **SIZES)
    rig = Rig(ScriptedModel(main, cost=cpu, **SIZES), draft)
    rig.planner.start_from(Priors(*({w: error * cpu(w) for w in WIDTHS} for error in errors), step))
    return rig


def prompt_of(length, seed=0):
    return np.random.default_rng(seed).integers(300, 500, length).tolist()


def seconds(rig, prompt, n=96, strategy="auto"):
    """Returns the time from the request to its last token."""
    began = rig.clock()
    assert rig.reply(prompt, n=n, strategy=strategy).tokens == by_hand(main, n, prompt=prompt)
    return rig.clock() - began


@cache
def plain_seconds(length, n):
    return seconds(rig_of(), prompt_of(length), n, "off")


FACTORS = st.floats(-3, 3).map(lambda power: 10**power)


@settings(max_examples=5)
@given(errors=st.tuples(FACTORS, FACTORS))
def test_stored_timings_that_are_far_off_change_nothing(errors):
    assert seconds(rig_of(errors=errors), prompt_of(40)) == pytest.approx(seconds(rig_of(), prompt_of(40)))


@settings(max_examples=15)
@given(
    seed=st.integers(0, 1000),
    slowdowns=st.tuples(st.floats(0, 3), st.floats(0, 3)),
    share=st.sampled_from([0.3, 0.7, 1]),
    tokens=st.integers(2, 100),
)
def test_an_engine_that_met_a_busy_machine_is_as_fast_as_a_new_one_from_its_second_answer(
    seed, slowdowns, share, tokens
):
    """While it is busy, a `share` of each model's passes take up to 1,000 times as long."""
    rig, rng = rig_of(), np.random.default_rng(seed)
    idle = {model: model.cost for model in (rig.main, rig.draft)}
    for model, power in zip(idle, slowdowns, strict=True):
        model.cost = lambda width, own=idle[model], power=power: (
            own(width) * 10 ** (power * rng.uniform(0.7, 1) * (rng.random() < share))
        )
    seconds(rig, prompt_of(40, seed), tokens)
    for model, cost in idle.items():
        model.cost = cost
    seconds(rig, prompt_of(40, 2000))
    assert seconds(rig_of(), prompt_of(40, 2001)) >= 0.95 * seconds(rig, prompt_of(40, 2001))


@pytest.mark.parametrize(
    ("step", "share"), [(0.05, 0), (0.12, 0), (0.12, 0.4), (0.12, 0.75), (0.3, 0.4), (0.9, 0.75)]
)
@pytest.mark.parametrize(
    ("length", "n"), [(4000, 1), (4000, 3), (4000, 20), (1000, 20), (400, 96), (40, 200)]
)
def test_no_prompt_is_answered_more_slowly_than_without_drafts(length, n, step, share):
    assert plain_seconds(length, n) >= 0.97 * seconds(rig_of(share, step), prompt_of(length), n)


@pytest.mark.parametrize("share", [0, 0.75])
@pytest.mark.parametrize(("length", "n"), [(10, 1), (10, 3), (100, 2), (100, 8), (100, 30)])
def test_a_short_request_loses_at_most_three_passes_to_trying_the_draft(length, n, share):
    assert seconds(rig_of(share), prompt_of(length), n) <= plain_seconds(length, n) + 3 * (n > 2)


def test_the_end_of_a_long_prompt_is_enough_to_draft_from():
    rig = rig_of()
    reply = rig.reply(prompt_of(4000), n=96, strategy="auto")
    assert (reply.tokens_per_second > 1.3, reply.draft_status, reply.draft_reason) == (True, "used", "")
    assert 100 < max(rig.draft.widths) < 1000


def test_more_of_the_prompt_is_read_once_drafts_have_paid_for_it():
    rig, prompt = rig_of(0.9), prompt_of(400)
    rig.reply(prompt, n=60, strategy="auto")
    assert len(rig.draft.cache) < 300
    rig.forget()
    rig.reply(prompt, n=600, strategy="auto")
    assert rig.draft.cache[:400] == prompt


def test_the_next_turn_of_a_chat_goes_on_from_the_same_window():
    rig, prompt = rig_of(), prompt_of(4000)
    prompt += [*rig.reply(prompt, n=40, strategy="auto").tokens, *prompt_of(10, 1)]
    held, passes = len(rig.draft.cache), len(rig.draft.widths)
    rig.reply(prompt, n=40, strategy="auto")
    assert max(rig.draft.widths[passes:]) < 20
    assert len(rig.draft.cache) > held > 200


def test_another_owners_window_is_not_taken_up():
    def unread(owner, most):
        job = rig.answer(prompt_of(4000)).job
        job.owner = owner
        drafter = rig.planner.sources["model"].join(job)
        drafter.follow(job.history)
        assert drafter.room
        return drafter.read_at_most(most)

    rig = rig_of()
    assert [unread("ann", 100), unread("ann", 200), unread("bob", 200)] == [100, 100, 200]


def test_a_draft_that_is_too_slow_reads_nothing_and_the_summary_says_why():
    rig = rig_of(step=0.9)
    reply = rig.reply(prompt_of(4000), n=20, strategy="auto")
    assert rig.draft.widths == []
    assert "draft model unused: 71% of its guesses are right, and each adds 90% to a pass" in summary(reply)
    assert reply.draft_status == "paused"
    assert summary(reply).endswith(reply.draft_reason)


def test_a_paused_draft_reads_nothing_of_the_next_prompt_and_the_summary_says_why():
    rig = rig_of(share=0)
    first = rig.reply(prompt_of(40), n=200, strategy="auto")
    assert "draft model mostly unused" in summary(first)
    assert int(first.draft_reason.partition("%")[0]) < 30
    passes = len(rig.draft.widths)
    rig.reply(prompt_of(4000, 1), n=20, strategy="auto")
    assert sum(rig.draft.widths[passes:]) < 100


@pytest.mark.parametrize("options", [{"strategy": "off"}, {"strategy": "fixed"}, {"drafters": ("repeats",)}])
def test_a_draft_model_that_was_not_left_to_auto_is_not_reported(options):
    reply = rig_of(step=0.9).reply(prompt_of(40), n=20, **{"strategy": "auto"} | options)
    assert reply.draft_status == ("used" if options == {"strategy": "fixed"} else "none")
    assert "draft model" not in summary(reply)
