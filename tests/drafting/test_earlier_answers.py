import sys

import numpy as np
import pytest

from draftline import Engine
from draftline.drafting import shared_text
from draftline.drafting.drafters import earlier_answers
from draftline.drafting.drafters.drafter import Node
from draftline.drafting.drafters.earlier_answers import EarlierAnswers
from draftline.drafting.drafters.repeats import Repeats
from draftline.errors import InputError
from tests.rigs.scripted import PROMPT, Rig, by_hand, chaotic


def knowing(*answers):
    earlier = EarlierAnswers()
    for answer in answers:
        earlier.add(b"> " + answer, 2)
    return earlier


def guessed(earlier, text):
    repeats = Repeats(earlier)
    repeats.follow(text)
    return bytes(token for token, _ in repeats.guess(Node(text, len(text))))


def test_the_commonest_follower_comes_first_unless_a_longer_context_says_otherwise():
    earlier = knowing(b"one: a", b"two: a", b"six: a", b"a long name: b")
    assert guessed(earlier, b"ten: ")[:2] == b"ab"
    assert guessed(earlier, b"a long name: ")[:2] == b"ba"
    assert guessed(earlier, b"?") == b""


def test_the_history_and_earlier_answers_both_guess_and_a_prompt_is_not_kept():
    earlier = EarlierAnswers()
    earlier.add(b"secret> xyA", 8)
    assert {*guessed(earlier, b"xyB xy")} == {*b"AB"}
    assert (guessed(earlier, b"sec"), guessed(earlier, b"?> ")) == (b"", b"x")


def test_a_new_habit_replaces_an_old_one():
    assert guessed(knowing(*[b"is a"] * 1000, *[b"is b"] * 30), b"> is ")[:2] == b"ba"


def test_the_stalest_text_is_dropped_and_a_recurring_one_stays(monkeypatch):
    monkeypatch.setattr(earlier_answers, "_MOST_CONTEXTS", 50)
    earlier = knowing(b"old", *(one for at in range(100) for one in (b"kept", bytes([128 + at] * 5))))
    assert (len(earlier._contexts), guessed(earlier, b"ol"), guessed(earlier, b"kep")) == (50, b"", b"t")


@pytest.mark.parametrize("alphabet", [2, 50])
def test_the_work_of_a_lookup_does_not_grow_with_what_is_kept(alphabet):
    def lines_run(answers):
        earlier, lines = EarlierAnswers(), []
        for text in np.random.default_rng(0).integers(0, alphabet, (answers, 200)).tolist():
            earlier.add(text, 0)

        def trace(*_):
            lines.append(1)
            return trace

        before = sys.gettrace()
        sys.settrace(trace)
        for end in range(16, len(text)):
            earlier.chances(tuple(text[:end]))
        sys.settrace(before)
        return len(lines)

    assert lines_run(100) < 1.5 * lines_run(2)


def accepted(rig, owner, **options):
    answer = rig.queue(**{"strategy": "auto", **options})
    answer.job.owner, answer.job.shares_drafts = owner or "", owner is not None
    rig.run()
    assert "accept" in options or answer.job.history[len(PROMPT) :] == by_hand(chaotic())
    return answer.result().accepted


@pytest.mark.parametrize(
    "options", [{}, {"drafters": ("repeats",)}, {"drafters": ("phrases",)}, {"strategy": "fixed"}], ids=str
)
def test_only_the_same_owner_is_drafted_from_an_answer(options):
    rig = Rig(chaotic())
    strangers = [accepted(rig, owner, **options) for owner in (None, None, "ann", "bob", "", None)]
    assert max(strangers) < 4 < 20 < accepted(rig, "ann", **options)
    rig.forget()
    assert accepted(rig, "ann", **options) < 4


def test_the_least_recent_owner_is_dropped(monkeypatch):
    monkeypatch.setattr(shared_text, "_MOST_OWNERS", 2)
    rig = Rig(chaotic())
    were_known = [accepted(rig, owner) > 20 for owner in ("ann", "bob", "ann", "cy", "ann", "bob")]
    assert were_known == [False, False, True, False, True, False]


def test_an_earlier_answer_cannot_steer_a_lenient_one():
    rig = Rig(chaotic())
    accepted(rig, "ann")
    assert accepted(rig, "ann", strategy="fixed", accept="lenient") < 4


def test_the_engine_takes_an_owner(main_gguf, kernels):
    with Engine(model=main_gguf, threads=1, draft_max=4, temperature=2, seed=1, max_tokens=40) as engine:
        first, other, again = (engine.generate("Hi", owner=owner) for owner in ("ann", "bob", "ann"))
        with pytest.raises(InputError, match="owner must be text"):
            engine.generate("Hi", owner=[])
        with pytest.raises(InputError, match="share_drafts must be True or False"):
            engine.generate("Hi", share_drafts="no")
    assert first.tokens == other.tokens == again.tokens
    assert first.rounds == other.rounds > 2 * again.rounds
