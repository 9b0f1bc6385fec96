"""The public API, on tiny models in the real llama.cpp."""

import itertools
import os
import shutil
import signal
import threading
import time
from contextlib import contextmanager

import llama_cpp
import numpy as np
import pytest

import draftline
from draftline import Engine, InputError, Reporter, RunError
from draftline.backend.context import Context
from draftline.backend.solo import Solo
from tests.rigs import tiny
from tests.rigs.clocks import counted_clock, flat_clock

SAMPLED = {"seed": 3, "max_tokens": 40}


def test_everything_public_can_be_imported():
    assert all(getattr(draftline, name).__name__ == name for name in draftline.__all__)


@pytest.mark.parametrize(
    "sampling",
    [{"temperature": 0}, {}, {"repeat_penalty": 1.3, "presence_penalty": 1, "frequency_penalty": 1}],
)
@pytest.mark.parametrize("prompt", ["Hi", "long " * 130], ids=["short", "long"])
def test_drafting_gives_the_tokens_of_off(engine, prompt, sampling):
    plain = engine.generate(prompt, strategy="off", **SAMPLED, **sampling)
    assert (plain.strategy, plain.drafted, plain.rounds, plain.kernels) == ("off", 0, 39, True)
    for length in (1, 4, 16, 255):
        reply = engine.generate(prompt, draft_max=length, **SAMPLED, **sampling)
        assert (reply.tokens, reply.text, reply.strategy) == (plain.tokens, plain.text, "fixed")
        assert 0 < reply.accepted < reply.drafted
    for drafters in ((), "model", "repeats,phrases"):
        engine.reset()
        reply = engine.generate(prompt, drafters=drafters, **SAMPLED, **sampling)
        assert (reply.tokens, reply.strategy) == (plain.tokens, "auto")
        assert all(name in (drafters or name) for name in reply.drafters)


@pytest.mark.parametrize(
    "option",
    [
        *(
            {"seed": 4},
            {"temperature": 2},
            {"top_k": 2},
            {"top_p": 0.3},
            {"min_p": 0.7},
            {"system": "Be kind"},
        ),
        *({"repeat_penalty": 3}, {"presence_penalty": 5}, {"frequency_penalty": 5}, {"raw": True}),
    ],
    ids=str,
)
def test_no_option_is_ignored_or_outlives_its_request(engine, option):
    usual = engine.generate("Hi", **SAMPLED).tokens
    assert engine.generate("Hi", **SAMPLED | option).tokens != usual
    assert engine.generate("Hi", **SAMPLED).tokens == usual


@pytest.mark.parametrize("call", ["llama_process", "llama_memory_seq_cp", "llama_memory_seq_rm"])
@pytest.mark.parametrize("after", [0, 1, 2, 5, 9, 14])
def test_ctrl_c_at_any_native_call_leaves_the_next_request_right(engine, monkeypatch, ctrl_c, call, after):
    expected = engine.generate("Hi", strategy="off", **SAMPLED).tokens
    real, calls = getattr(llama_cpp, call), itertools.count()

    def interrupted(*arguments):
        if next(calls) == after:
            ctrl_c(engine)
        return real(*arguments)

    flat_clock(engine)
    monkeypatch.setattr(llama_cpp, call, interrupted)
    trees = {"strategy": "auto", "draft_max": 12}
    with pytest.raises(KeyboardInterrupt):
        engine.generate("Hi", **SAMPLED, **trees)
    assert engine.generate("Hi", **SAMPLED, **trees).tokens == expected


@pytest.fixture
def ctrl_c():
    """For the engine's thread to call. It returns when the main thread has stopped its request."""

    def press(engine):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        while engine._pair.scheduler.running and not engine._pair._loader.abort._text.value:
            time.sleep(0.001)

    outer = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield press
    signal.signal(signal.SIGINT, outer)


def test_ctrl_c_ends_a_long_pass_early_and_spares_the_cache(engine, monkeypatch, ctrl_c):
    expected = engine.generate("long " * 40, **SAMPLED).tokens
    engine.reset()
    engine.generate("Hi", **SAMPLED)
    real, statuses = llama_cpp.llama_process, []

    def interrupted(*arguments):
        monkeypatch.undo()
        ctrl_c(engine)
        statuses.append(real(*arguments))
        return statuses[-1]

    monkeypatch.setattr(llama_cpp, "llama_process", interrupted)
    with pytest.raises(KeyboardInterrupt):
        engine.generate("long " * 40, strategy="off", **SAMPLED)
    reply = engine.generate("long " * 40, **SAMPLED)
    assert (statuses, reply.tokens, reply.cached_tokens) == ([2], expected, 7)


def test_the_widest_draft_of_a_model_for_itself_is_all_accepted(main_gguf, kernels):
    with Engine(model=main_gguf, draft=main_gguf) as engine:
        reply = engine.generate("Hi", temperature=0, draft_max=255, max_tokens=513)
    assert (reply.rounds, reply.drafted, reply.accepted) == (2, 510, 510)


def test_a_random_seed_is_reported_and_repeats_the_text(engine):
    first, second = (engine.generate("Hi", max_tokens=20) for _ in range(2))
    assert first.seed != second.seed
    assert engine.generate("Hi", max_tokens=20, seed=first.seed).tokens == first.tokens


def test_a_prompt_is_cached_until_a_reset(engine):
    counts = [engine.generate("Hi", max_tokens=2).cached_tokens for _ in range(2)]
    engine.reset()
    assert [*counts, engine.generate("Hi", max_tokens=2).cached_tokens] == [
        0,
        len(engine.tokenize("Hi")) - 1,
        0,
    ]


def test_prompts_around_the_end_of_the_context(main_gguf, draft_gguf, kernels):
    with Engine(model=main_gguf, draft=draft_gguf, ctx_size=256, draft_max=16, raw=True, seed=1) as engine:
        for length in range(236, 256):
            reply = engine.generate("a" * (length - 1))
            assert (reply.finish_reason, reply.prompt_tokens, reply.generated_tokens) == (
                "context",
                length,
                256 - length,
            )
            assert reply.tokens == engine.generate("a" * (length - 1), strategy="off").tokens
        for length in (256, 257):
            with pytest.raises(InputError, match=f"has {length} tokens and the context holds 256"):
                engine.generate("a" * (length - 1))


def fail_a_pass(patch, role, number, code):
    """Makes that pass of the main or the draft model read a wrong token, and return llama.cpp's `code`."""
    decode, add_token, calls = llama_cpp.llama_process, llama_cpp.llama_batch_ext_add_token, []
    extend, spoilt = Context.extend, []

    def counted(model, reads):
        calls.extend([model] * (model.weights.path.stem == role))
        spoilt[:] = [model] if model.weights.path.stem == role and len(calls) == number else []
        return extend(model, reads)

    def failing(*arguments):
        status = None if spoilt and code == 1 else decode(*arguments)  # Other codes leave the cache changed.
        return code if spoilt else status

    def checked(get):
        return lambda context: pytest.fail("read logits after a failure") if spoilt else get(context)

    patch.setattr(Context, "extend", counted)
    patch.setattr(llama_cpp, "llama_process", failing)
    patch.setattr(llama_cpp, "llama_get_logits", checked(llama_cpp.llama_get_logits))
    patch.setattr(
        llama_cpp, "llama_batch_ext_add_token", lambda *to: add_token(*to[:2], 5 if spoilt else to[2])
    )


@pytest.mark.parametrize("code", [1, -1, -2, -3])
@pytest.mark.parametrize("number", [1, 3])
def test_a_failed_decode_is_a_clear_error_and_the_next_request_is_right(engine, monkeypatch, code, number):
    expected = engine.generate("Hi", strategy="fixed", **SAMPLED)
    engine.reset()
    with monkeypatch.context() as patch:
        fail_a_pass(patch, "main", number, code)
        with pytest.raises(RunError, match=rf"could not run .*\(code {code}\)"):
            engine.generate("Hi", **SAMPLED)
    reply = engine.generate("Hi", strategy="fixed", **SAMPLED)
    assert (reply.tokens, reply.accepted) == (expected.tokens, expected.accepted)


@pytest.mark.parametrize(("number", "code"), [(1, 1), (2, -1), (5, -2)])
def test_a_failed_decode_of_the_draft_is_only_a_note(engine, monkeypatch, caplog, number, code):
    expected = engine.generate("Hi", strategy="off", **SAMPLED)
    fail_a_pass(monkeypatch, "draft", number, code)
    assert engine.generate("Hi", strategy="fixed", **SAMPLED).tokens == expected.tokens
    assert ["without the draft model" in line for line in caplog.messages] == [True]


def test_an_abandoned_stream_cannot_disturb_the_next_request(engine):
    expected = engine.generate("Other", **SAMPLED)
    abandoned = engine.stream([{"role": "user", "content": "Hi"}], **SAMPLED)
    next(abandoned)
    with pytest.raises(RunError, match="has not ended"):
        _ = abandoned.reply
    stream = engine.stream("Other", **SAMPLED)
    first = next(stream)
    del abandoned
    assert first + "".join(stream) == stream.reply.text == expected.text


def test_a_closed_engine_refuses_instead_of_crashing(engine):
    stream = engine.stream("Hi")
    next(stream)
    engine.close()
    for use in (lambda: list(stream), lambda: engine.generate("Hi"), lambda: engine.tokenize("Hi")):
        with pytest.raises(RunError, match="clos"):
            use()


def test_options_that_only_a_command_acts_on_are_refused(engine, main_gguf):
    for use in (lambda: Engine(model=main_gguf, json=True), lambda: engine.generate("Hi", json=True)):
        with pytest.raises(InputError, match="command line only"):
            use()


def test_a_stream_keeps_its_models_alive(main_gguf):
    assert "".join(Engine(model=main_gguf).stream("Hi", **SAMPLED))


def test_the_draft_is_loaded_only_when_a_request_needs_it(tmp_path, main_gguf, draft_gguf):
    with Engine(model=main_gguf, draft=tmp_path / "later.gguf", strategy="off") as engine:
        assert engine.generate("Hi", **SAMPLED).drafted == 0
        (tmp_path / "later.gguf").symlink_to(draft_gguf)
        assert engine.generate("Hi", strategy="fixed", **SAMPLED).drafted > 0


def test_with_no_draft_model_drafts_come_from_the_text(main_gguf, kernels):
    with Engine(model=main_gguf, draft="none", temperature=0, max_tokens=300) as engine:
        replies = {
            strategy: engine.generate("Hi", strategy=strategy) for strategy in ("off", "fixed", "auto")
        }
    assert replies["off"].tokens == replies["fixed"].tokens == replies["auto"].tokens
    assert (list(replies["fixed"].drafters), "model" in replies["auto"].drafters) == (["repeats"], False)


def test_a_draft_model_never_stops_silently(main_gguf, draft_gguf, kernels, notes):
    with Engine(reporter=notes, model=main_gguf, draft=draft_gguf, ctx_size_draft=30) as engine:
        replies = [engine.generate("Hi", **SAMPLED) for _ in range(2)]
    assert [reply.generated_tokens for reply in replies] == [40, 40]
    (note,) = notes.all
    assert "holds 30 tokens" in note


def test_threads_and_contexts_reach_both_models(main_gguf, draft_gguf, monkeypatch):
    create, seen = llama_cpp.llama_init_from_model, []

    def spy(model, params):
        seen.append((params.n_threads, params.n_threads_batch, params.n_ctx))
        return create(model, params)

    monkeypatch.setattr(llama_cpp, "llama_init_from_model", spy)
    Engine(model=main_gguf, draft=draft_gguf, threads=3, ctx_size=0, ctx_size_draft=512).close()
    assert seen == [(3, 3, 2048), (3, 3, 512)]


def test_log_probabilities_are_the_main_models_own_with_any_draft(engine, main_gguf, kernels):
    replies = [
        engine.generate("Hi", logprobs=3, strategy=name, **SAMPLED) for name in ("off", "fixed", "auto")
    ]
    assert replies[0].logprobs == replies[1].logprobs == replies[2].logprobs
    prompt, reply = engine.tokenize("Hi"), replies[0]
    model = Solo.load(main_gguf, context_size=256, threads=1, kernels=kernels)
    logits = model.extend(prompt + reply.tokens[:-1], 0, len(reply.tokens)).astype(float)
    for row, token, entry in zip(logits, reply.tokens, reply.logprobs, strict=True):
        row -= np.log(np.exp(row).sum())
        assert (entry["id"], entry["logprob"]) == (token, pytest.approx(row[token], abs=1e-5))
        assert [rival["logprob"] for rival in entry["top"]] == pytest.approx(sorted(row)[:-4:-1], abs=1e-5)
        assert [*entry] == ["token", "id", "logprob", "top"]
    assert engine.generate("Hi", logprobs=0, **SAMPLED).logprobs[0]["top"] == []
    assert "logprobs" not in engine.generate("Hi", **SAMPLED).to_dict()


@pytest.mark.parametrize("change", ["truncated", "overwritten"])
def test_a_changed_file_ends_drafting_and_only_a_changed_main_model_is_refused(
    main_gguf, draft_gguf, tmp_path, notes, change
):
    def spoil(path):
        with path.open("r+b") as file:
            file.truncate(1000) if change == "truncated" else file.write(path.read_bytes()[::-1])

    main, draft = (shutil.copy(path, tmp_path / path.name) for path in (main_gguf, draft_gguf))
    for path in (main, draft):
        os.utime(path, (1, 1))
    with Engine(model=main, draft=draft, reporter=notes, strategy="fixed") as engine:
        expected = engine.generate("Hi", **SAMPLED).tokens
        spoil(draft)
        assert engine.generate("Hi", **SAMPLED).tokens == expected
        assert ["draft.gguf has been changed" in note for note in notes.all] == [True]
        spoil(main)
        with pytest.raises(RunError, match=r"main\.gguf has been changed"):
            engine.generate("Hi", **SAMPLED)


@pytest.mark.parametrize(
    "options",
    [{"strategy": "fixed"}, {"strategy": "fixed", "accept": "rejection"}, {"drafters": "model"}],
    ids=str,
)
def test_a_draft_model_that_gives_nan_is_dropped_with_a_note(main_gguf, kernels, tmp_path, notes, options):
    def poison(writer):
        writer.add_tensor("output_norm.weight", np.full(tiny.WIDTH, np.nan, np.float32))

    draft = tiny.write_gguf(tmp_path / "nan.gguf", edit=poison, without=["output_norm"])
    with Engine(model=main_gguf, draft=draft, reporter=notes, temperature=0, max_tokens=200) as engine:
        counted_clock(engine, lambda width: 1 + width / 10)
        handles = [engine.submit("Hi", **options) for _ in range(2)]
        tokens = [handle.result().tokens for handle in handles]
        assert tokens == [engine.generate("Hi", strategy="off").tokens] * 2
        assert engine.generate("Hi", **options, temperature=1).generated_tokens == 200
    assert sum("Going on without the draft model" in note for note in notes.all) == 1


def test_a_model_whose_file_was_replaced_goes_on_as_it_was(main_gguf, draft_gguf, tmp_path):
    path = shutil.copy(main_gguf, tmp_path / "m.gguf")
    with Engine(model=path) as engine:
        before = engine.generate("Hi", **SAMPLED).tokens
        shutil.copy(draft_gguf, tmp_path / "new.gguf").replace(path)
        assert engine.generate("Hi", **SAMPLED).tokens == before


@pytest.mark.parametrize("shape", [{"draft_max": 4}, {}], ids=["fixed", "auto"])
def test_only_the_drafters_that_were_named_draft_even_if_there_is_no_sibling(main_gguf, notes, shape):
    with Engine(model=main_gguf, draft="auto", drafters="model", reporter=notes, **shape) as engine:
        assert engine.generate("ab" * 50, temperature=0, max_tokens=200).drafted == 0
    assert "Nothing is drafted" in notes.all[-1]


def test_a_long_prompt_shows_its_progress(main_gguf, monkeypatch):
    shown, seen = [], threading.Event()

    class Watching(Reporter):
        @contextmanager
        def progress(self, label, *, in_bytes=False):
            yield lambda done, total: (shown.append((label, done, total)), seen.set())

    monkeypatch.setattr("draftline.engine.handle._PROGRESS_SECONDS", 0.01)
    with Engine(model=main_gguf, reporter=Watching(), raw=True, ctx_size=1024) as engine:
        extend = engine._pair.main.extend
        engine._pair.main.extend = lambda reads: (
            seen.clear(),
            seen.wait(),
            seen.clear(),
            seen.wait(),
            extend(reads),
        )[-1]
        engine.generate("a" * 499, max_tokens=1)
    assert {("Reading a prompt of 500 tokens", done, 500) for done in (0, 128, 256, 384)} <= {*shown}
