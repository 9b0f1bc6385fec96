import numpy as np
import pytest

from draftline.decoding.sampler import Sampler
from draftline.drafting.drafters.draft_model import confidence
from tests.rigs.scripted import PROMPT, VOCAB, Rig, ScriptedModel, by_hand, chaotic, reciting


def with_confidences(shares):
    """Token 0 gets each share in turn, and nine others the rest."""

    def script(history):
        share = shares[len(history) - len(PROMPT)]
        return np.log([share, *[(1 - share) / 9] * 9, *[1e-4] * (VOCAB - 10)])

    return script


def drafted(shares, longest, min_probability=0, shortest=0):
    """The length of the first draft. It follows the token that comes with the prompt."""
    rig = Rig(chaotic(), with_confidences([0.5, *shares, *[0.5] * 20]))
    stream = rig.stream(n=12, draft_max=longest, draft_p_min=min_probability, draft_min=shortest)
    list(stream)
    return stream.tally.passes[1].depth


def test_confidence_is_a_share_of_the_top_ten_only():
    assert confidence(with_confidences([0.6])(PROMPT).astype(np.float32)) == pytest.approx(0.6)


@pytest.mark.parametrize(
    ("shape", "length"),
    [
        ({"longest": 5}, 5),
        ({"longest": 2}, 2),
        ({"longest": 5, "min_probability": 0.9}, 2),
        ({"longest": 5, "min_probability": 0.6}, 3),
        ({"longest": 5, "min_probability": 0.99}, 0),
        ({"longest": 5, "min_probability": 0.6, "shortest": 3}, 3),
        ({"longest": 5, "min_probability": 0.6, "shortest": 4}, 0),
    ],
)
def test_max_min_and_p_min_shape_the_draft(shape, length):
    assert drafted([0.95, 0.92, 0.7, 0.3, 0.98], **shape) == length


@pytest.mark.parametrize("context", [2, 3, 4, 20])
def test_drafting_stops_where_the_draft_context_ends(context):
    reply = Rig(chaotic(), ScriptedModel(chaotic(), context_size=context)).reply()
    assert reply.tokens == by_hand(chaotic())
    assert reply.drafted == {2: 0, 3: 0, 4: 1, 20: 14}[context]


@pytest.mark.parametrize(("main", "draft"), [(300, 400), (400, 300)])
@pytest.mark.parametrize("strategy", ["fixed", "auto"])
def test_an_id_beyond_a_vocabulary_never_reaches_that_model(main, draft, strategy):
    models = [ScriptedModel(chaotic(size=size), vocab_size=size) for size in (main, draft)]
    sampler = Sampler(repeat_penalty=1.2)
    assert Rig(*models).reply(sampler=sampler, strategy=strategy).tokens == by_hand(
        chaotic(size=main), sampler=sampler
    )


@pytest.mark.parametrize(
    ("shape", "drafted"), [({}, 8), ({"draft_max": 2}, 6), ({"draft_min": 4}, 8), ({"draft_p_min": 0.6}, 4)]
)
def test_with_no_draft_model_the_chain_is_repeated_text(shape, drafted):
    prompt, script = [*PROMPT, *b"abcdefghijkl"], reciting(list(b"abcdefghijkl" * 2))
    reply = Rig(script).reply(prompt, n=11, strategy="fixed", **shape)
    assert reply.text == "abcdefghijk"
    assert reply.drafters == {"repeats": {"drafted": drafted, "accepted": drafted}}
