"""Drafts from a prediction, the main model itself and another vocabulary; a model that is streamed."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from draftline import Engine, InputError
from draftline.backend.kernels.native import Streaming
from draftline.backend.weights import Weights
from draftline.decoding.job import PredictedText
from draftline.drafting.drafters.drafter import Node
from draftline.drafting.drafters.prediction import Prediction
from draftline.placement import layer_skip, streaming
from draftline.text.translation import Translation
from tests.rigs import architectures, puppet, tiny
from tests.rigs.clocks import counted_clock, flat_clock
from tests.rigs.process import assert_refused, draftline, json_of
from tests.rigs.turns import two_turns

WAYS = ({"draft_max": 5}, {"strategy": "auto", "draft_max": 30})
SAMPLING = pytest.mark.parametrize("sampling", [{"temperature": 0}, {"seed": 3}], ids=["greedy", "seeded"])


def missed(prediction, answer):
    """The places in the answer where the first guess is wrong."""
    drafter, history, wrong = Prediction(PredictedText(prediction), 1), [0], []
    for at, token in enumerate(answer):
        drafter.follow(history)
        guesses = drafter.guess(Node(history, len(history)))
        wrong += [] if guesses and guesses[0][0] == token else [at]
        history.append(token)
    return wrong


@pytest.mark.parametrize(("removed", "added"), [(0, 0), (1, 1), (0, 7), (9, 0), (300, 2), (5, 40)])
@pytest.mark.parametrize("at", [0, 200])
def test_a_prediction_finds_its_place_again_after_an_edit(at, removed, added):
    rng = np.random.default_rng(0)
    text = rng.zipf(1.3, 800).clip(max=999).tolist()  # A few tokens are everywhere, as in code.
    answer = [*text[:at], *rng.integers(1000, 2000, added).tolist(), *text[at + removed :]]
    wrong = missed(text, answer)
    assert all(at <= place < at + added + 5 for place in wrong), wrong


def test_of_two_like_passages_a_prediction_takes_the_next():
    block = list(range(10, 30))
    text = [*block, 1, 2, *block, 3, 4, *block, 5, 6]
    answer = [*text[:30], 99, *text[31:]]
    assert missed(text, answer) == [30, 31]


@given(st.lists(st.integers(0, 3), min_size=1, max_size=30), st.lists(st.integers(0, 4), max_size=30))
def test_a_predictions_guesses_below_the_root_are_those_that_it_would_make_there(text, path):
    ahead, behind, node = Prediction(PredictedText(text), 1), Prediction(PredictedText(text), 1), Node([9], 1)
    for depth, token in enumerate([*path, 0]):
        behind.follow(history := [9, *path[:depth]])
        assert ahead.guess(node) == behind.guess(Node(history, len(history)))
        node = node.child(token)


@SAMPLING
def test_a_prediction_saves_passes_and_changes_no_token(engine, tmp_path, sampling):
    (letters := tmp_path / "letters.gbnf").write_text("root ::= [a-z]{2000}")
    asked = {"grammar": letters, "max_tokens": 200, **sampling}
    plain = engine.generate("Write.", strategy="off", **asked)
    (good := tmp_path / "good.txt").write_text(f"{plain.text[:50]}EDIT{plain.text[55:120]}{plain.text[130:]}")
    (useless := tmp_path / "useless.txt").write_text("0123456789 " * 50)
    counted_clock(engine, lambda width: 1 + 0.02 * width)
    for options in ({}, {"draft_max": 20}, {"accept": "rejection"}):
        reply = engine.generate("Write.", prediction=good, **asked, **options)
        assert (reply.tokens, reply.prompt_tokens) == (plain.tokens, plain.prompt_tokens)
        assert reply.rounds < 30
        assert reply.drafters["prediction"]["accepted"] > 100
    reply = engine.generate("Write.", prediction=useless, **asked)
    assert (reply.tokens, "prediction" in reply.drafters) == (plain.tokens, False)


def test_a_prediction_that_cannot_be_used_is_said(main_gguf, tmp_path):
    run = ("run", "Hi", "-m", main_gguf, "-n", 2)
    assert_refused(draftline(*run, "--prediction", tmp_path / "absent.py"), "absent.py")
    assert_refused(draftline(*run, "--drafters", "prediction"), "needs --prediction")
    assert "--prediction is not used" in draftline(*run, "--prediction", __file__, "--strategy", "off").stderr


@SAMPLING
@pytest.mark.parametrize("name", ["llama", "qwen3moe", "gemma3", "lfm2"])
def test_a_model_drafts_for_itself_and_keeps_its_tokens(kernels, tmp_path, name, sampling):
    with Engine(model=architectures.write(tmp_path / "m.gguf", name), draft="self", ctx_size=512) as engine:
        main, draft = engine._pair._contexts
        assert draft.weights is main.weights
        flat_clock(engine)
        plain = [reply.tokens for reply in two_turns(engine, strategy="off", **sampling)]
        for options in WAYS:
            replies = two_turns(engine, **options, **sampling)
            assert [reply.tokens for reply in replies] == plain
            assert replies[0].drafters["model"]["drafted"] > replies[0].drafters["model"]["accepted"]


@pytest.mark.parametrize("idle", [0, 1])
def test_the_layer_that_matters_least_is_skipped_and_remembered(kernels, tmp_path, monkeypatch, idle):
    plain = list(tiny.weights())
    ends = (f"blk.{idle}.attn_output.weight", f"blk.{idle}.ffn_down.weight")
    monkeypatch.setattr(
        tiny, "weights", lambda *_: [(n, h, w / 1000 if n in ends else w) for n, h, w in plain]
    )
    path = tiny.write_gguf(tmp_path / "m.gguf")
    for _ in range(2):
        with Engine(model=path, draft="SELF") as engine:
            assert engine._pair._contexts[1].arithmetic[-2:] == ("without", idle)
            reply = engine.generate("Hi", seed=1, max_tokens=60, draft_max=3)
        assert reply.accepted > 0.7 * reply.drafted
        monkeypatch.delattr(layer_skip, "_Probe", raising=False)


def test_self_needs_our_kernels(main_gguf, kernels):
    with pytest.raises(InputError, match="--draft self skips layers inside"):
        Engine(model=main_gguf, draft="self", kernels="off")
    assert "will draft for itself" in json_of("check", "-m", main_gguf, "-md", "self")["checks"][0]["reason"]


@SAMPLING
@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_a_draft_whose_tokens_have_other_numbers_is_often_right(
    kernels, tmp_path, monkeypatch, notes, sampling, architecture
):
    main, usual = architectures.write(tmp_path / "m.gguf", architecture), tiny.weights
    order = [*np.random.default_rng(0).permutation(256), *range(256, tiny.VOCAB)]
    shuffled = [tiny.tokens()[at] for at in order]
    with monkeypatch.context() as patch:
        patch.setattr(
            tiny,
            "weights",
            lambda *a: [(n, h, w[order] if len(w) == tiny.VOCAB else w) for n, h, w in usual(*a)],
        )
        patch.setattr(tiny, "tokens", lambda: shuffled)
        draft = architectures.write(tmp_path / "d.gguf", architecture, 0.05)
    with Engine(model=main, draft=draft, ctx_size=512, reporter=notes) as engine:
        flat_clock(engine)
        plain = [reply.tokens for reply in two_turns(engine, strategy="off", **sampling)]
        for options in WAYS:
            replies = two_turns(engine, **options, **sampling, drafters="model")
            assert [reply.tokens for reply in replies] == plain
            assert replies[0].accepted > 15
    assert ["another vocabulary" in note for note in notes.all] == [True]


@pytest.fixture(scope="module")
def real_vocabularies(llama_source, tmp_path_factory):
    folder, models = tmp_path_factory.mktemp("vocabularies"), llama_source / "models"
    template = models / "templates/Qwen-Qwen3-0.6B.jinja"
    return {
        name: puppet.write(folder / f"{name}.gguf", models / f"ggml-vocab-{name}.gguf", template)
        for name in ("gpt-2", "qwen2", "llama-spm")
    }


@pytest.mark.parametrize(
    ("main", "draft"), [("qwen2", "gpt-2"), ("gpt-2", "llama-spm"), ("llama-spm", "qwen2")]
)
def test_real_vocabularies_meet_in_the_text(real_vocabularies, main, draft):
    weights = [Weights(real_vocabularies[name], kernels=None) for name in (main, draft)]
    ours, theirs = (one.vocabulary for one in weights)
    translation = Translation(ours, theirs)
    tokens = ours.tokenize("Misunderstanding 天気 🙂,\n\n    def f(x): return 12345", parse_control=False)
    text = b"".join(map(ours.piece, tokens))
    assert b"".join(map(theirs.piece, translation.text_to_draft(tokens))) == text
    spelt = [token for own in tokens for token in translation.to_draft(own)]
    assert b"".join(map(theirs.piece, spelt)) == text
    assert all(theirs.piece(token).startswith(ours.piece(translation.to_main(token))) for token in spelt)
    assert translation.to_main(theirs.control_tokens[theirs.eos_text]) in ours.end_tokens


@pytest.mark.parametrize("context", [None, 80])
def test_a_draft_that_spells_a_token_in_many_of_its_own(kernels, real_vocabularies, draft_gguf, context):
    """The tiny draft has only bytes. Its context may run out before the main model's text does."""
    with Engine(
        model=real_vocabularies["qwen2"], draft=draft_gguf, ctx_size=512, ctx_size_draft=context
    ) as engine:
        flat_clock(engine)
        asked = {"seed": 1, "max_tokens": 30, "top_k": 3000, "top_p": 1}
        plain = engine.generate("Hello there", strategy="off", **asked)
        for options in (*WAYS, {"accept": "lenient", "lenience": 0}):
            reply = engine.generate("Hello there", **asked, **options)
            assert (reply.tokens == plain.tokens or "accept" in options, reply.drafted > 0) == (True, True)


@pytest.mark.parametrize("name", ["llama", "qwen3moe"])
@pytest.mark.parametrize("resident", [0, 0.5])
def test_a_streamed_model_has_the_bits_of_one_in_memory(
    kernels, tmp_path, draft_gguf, monkeypatch, name, resident
):
    def scores():
        with Engine(model=path, draft=draft_gguf) as engine:
            return engine.generate("A prompt. " * 30, seed=1, max_tokens=30, logprobs=1, draft_max=3).logprobs

    path = architectures.write(tmp_path / "m.gguf", name)
    expected = scores()
    monkeypatch.setattr(streaming, "plan", lambda *_: Streaming(resident, 2**18))
    assert scores() == expected
