"""MTP, EAGLE-3 and DFlash heads and Gemma 4's assistants, in the real llama.cpp.

`head_guesses.json` has what llama-server guesses with the same files. To record it again, name that program
in LLAMA_SERVER and run this file.
"""

import json
import os
import re
import time
from pathlib import Path

import numpy as np
import pytest

from draftline import Engine, InputError
from draftline.bench import peer
from draftline.decoding import scheduler
from draftline.drafting.draft_passes import DraftPasses
from draftline.settings.schema import Settings
from tests.rigs import architectures, heads
from tests.rigs.clocks import counted_clock, flat_clock
from tests.rigs.heads import KINDS
from tests.rigs.process import assert_refused, draftline, json_of
from tests.rigs.turns import two_turns

RECORDED = Path(__file__).with_name("head_guesses.json")
PROMPT, DRAFT, TOKENS = "The quick brown fox jumps.", 3, 40
CASES = [(kind, rigged) for kind in KINDS for rigged in (False, True) if "MTP" in kind or not rigged]


@pytest.fixture(scope="module")
def pairs(tmp_path_factory, kernels):
    return {case: heads.pair(tmp_path_factory.mktemp("heads"), case[0], rigged=case[1]) for case in CASES}


def of_llama_server(program, main, head, kind, prompt, log):
    """Its answer, and the three likeliest tokens of each step of each draft with their probabilities."""
    name = {"EAGLE-3": "eagle3", "DFlash": "dflash"}.get(kind, "mtp")
    command = [
        program,
        "-m",
        main,
        *["-md", head] * (head != main),
        "--spec-type",
        f"draft-{name}",
        "-np",
        "1",
    ]
    command += [
        "--spec-draft-n-max",
        str(DRAFT),
        "--spec-draft-p-min",
        "0",
        "-c",
        "512",
        "-v",
        "--log-file",
        log,
    ]
    with peer.running(
        "llama-server", [*map(str, command)], Settings(temperature=0, seed=1), lambda _: prompt
    ) as server:
        tokens = server.run("", TOKENS).tokens
        time.sleep(0.5)  # Its log is written by another thread.
    found = re.findall(
        r"draft candidate +\d+, pos +\d+: +(\d+) \( *([\d.]+)\)", log.read_text(errors="replace")
    )
    guesses = [[int(token), float(share)] for token, share in found]
    return {"tokens": tokens, "steps": [guesses[at : at + 3] for at in range(0, len(guesses), 3)]}


@pytest.mark.parametrize(("kind", "rigged"), CASES)
def test_our_guesses_are_llama_servers_step_by_step(pairs, kind, rigged, monkeypatch, tmp_path):
    def watched(passes, asks, use):
        def note(job, rows):
            top = np.argsort(-rows[0])[:10]
            shares = np.exp(rows[0][top] - rows[0][top[0]])
            steps.append(dict(zip(top.tolist(), shares / shares.sum(), strict=True)))
            use(job, rows)

        return score(passes, asks, note)

    steps, score, name = [], DraftPasses.score, kind + ", rigged" * rigged
    monkeypatch.setattr(DraftPasses, "score", watched)
    with Engine(model=pairs[kind, rigged][0], draft=pairs[kind, rigged][1], ctx_size=512) as engine:
        reply = engine.generate(PROMPT, temperature=0, max_tokens=TOKENS, draft_max=DRAFT)
        prompt = engine.tokenize(PROMPT)
    if program := os.environ.get("LLAMA_SERVER"):
        theirs = of_llama_server(program, *pairs[kind, rigged], kind, prompt, tmp_path / "log")
        recorded = (json.loads(RECORDED.read_text()) if RECORDED.exists() else {}) | {name: theirs}
        RECORDED.write_text(
            "{\n" + ",\n".join(f'"{key}": {json.dumps(one)}' for key, one in recorded.items()) + "\n}\n"
        )
    theirs = json.loads(RECORDED.read_text())[name]
    assert reply.tokens == theirs["tokens"]
    compared = (
        min(len(steps), len(theirs["steps"])) - 2 * DRAFT
    )  # The last drafts are cut to fit, each in its own way.
    assert compared >= 24
    for ours, expected in zip(steps[:compared], theirs["steps"], strict=False):
        assert [ours.get(token) for token, _ in expected] == pytest.approx(
            [share for _, share in expected], abs=0.01
        )
    assert reply.drafted > reply.accepted >= (15 if rigged else 4)


@pytest.mark.parametrize(("kind", "rigged"), CASES)
def test_the_tokens_are_those_of_off_over_two_turns(pairs, kind, rigged):
    (main, head), sampling = pairs[kind, rigged], {"seed": 3} if rigged else {"temperature": 0}
    with Engine(model=main, ctx_size=512) as alone:
        plain = [reply.tokens for reply in two_turns(alone, strategy="off", **sampling)]
    with Engine(model=main, draft=head, ctx_size=512) as engine:
        flat_clock(engine)
        for options in (
            {"strategy": "off"},
            {"draft_max": 4},
            {"draft_max": 20},
            {"strategy": "auto", "draft_max": 30},
        ):
            replies = two_turns(engine, **options, **sampling)
            assert [reply.tokens for reply in replies] == plain
            assert options == {"strategy": "off"} or replies[0].drafters["model"]["drafted"]
        assert engine._pair.planner.sources["model"].states.missed == 0


@pytest.mark.parametrize("kind", ["MTP inside", "MTP"])
def test_a_head_that_is_often_right_gives_over_two_tokens_a_pass(pairs, kind):
    with Engine(model=pairs[kind, True][0], draft=pairs[kind, True][1]) as engine:
        counted_clock(engine, lambda width: 1 + 0.05 * width)
        reply = engine.generate(PROMPT, seed=1, max_tokens=100, drafters="model")
    assert reply.generated_tokens / reply.rounds > 2


@pytest.mark.parametrize("kind", KINDS)
def test_requests_that_share_passes_get_the_drafts_that_they_get_alone(pairs, kind):
    def drafts(replies):
        return [(reply.tokens, reply.drafted, reply.accepted) for reply in replies]

    prompts, asked = (
        [f"{PROMPT * 8} Question {n}?" for n in range(4)],
        {"seed": 1, "max_tokens": 150, "draft_max": 3},
    )
    with Engine(model=pairs[kind, False][0], draft=pairs[kind, False][1], parallel=4) as engine:
        alone = drafts(engine.generate(prompt, **asked) for prompt in prompts)
        engine.reset()
        answers = [engine.submit(prompt, **asked) for prompt in prompts]
        assert drafts(answer.result() for answer in answers) == alone
        assert max(one.width for one in answers[0].output.tally.passes[1:]) >= 16
        assert engine._pair.planner.sources["model"].states.missed == 0


def test_an_assistant_that_is_tested_on_earlier_tokens_guesses_as_it_did_then(pairs, monkeypatch):
    def watched(passes, asks, use):
        (ask,) = asks
        if not ask.nodes[0].parent and len(then) >= 3:
            rows = passes.source.score([ask._replace(earlier=3)])[ask.job]
            at = len(ask.job.history)
            compared.extend(
                np.allclose(then[at - 3 + n], rows[n], atol=1e-3) for n in range(3) if at - 3 + n in then
            )

        def note(job, rows):
            then[len(job.history)] = rows[0].copy()
            use(job, rows)

        return score(passes, asks, note)

    then, compared, score = {}, [], DraftPasses.score
    monkeypatch.setattr(DraftPasses, "score", watched)
    with Engine(
        model=pairs["assistant", False][0], draft=pairs["assistant", False][1], ctx_size=512
    ) as engine:
        engine.generate(PROMPT, temperature=0, max_tokens=TOKENS, draft_max=1)
    assert len(compared) > 15
    assert all(compared)


@pytest.mark.parametrize("kind", KINDS)
def test_a_head_has_its_part_in_the_prompt_cache(pairs, kind, monkeypatch):
    def asked(question, **options):
        with Engine(model=pairs[kind, False][0], draft=pairs[kind, False][1], **options) as engine:
            reply = engine.generate(PROMPT * 30 + question, seed=1, max_tokens=20, draft_max=3)
            return reply, engine._pair.planner.sources["model"].states.missed

    monkeypatch.setattr(scheduler, "_SLOW_SECONDS", 0)
    asked("Why?")
    (cached, missed), (fresh, _) = asked("And how?"), asked("And how?", prompt_cache=False)
    assert (cached.tokens, cached.cached_tokens > 600, missed <= 32) == (fresh.tokens, True, True)


@pytest.mark.parametrize("kind", KINDS)
def test_a_head_gets_the_hidden_states_of_its_own_owner_only(pairs, kind):
    with Engine(model=pairs[kind, False][0], draft=pairs[kind, False][1]) as engine:
        engine.generate(PROMPT, owner="ann", seed=1, max_tokens=9, draft_max=3)
        states, text = engine._pair.planner.sources["model"].states, engine.tokenize(PROMPT)
        known = [states.known_until(owner, text, 0, len(text)) for owner in ("ann", "bob", "")]
    assert (known, states.missed) == ([len(text), 0, 0], 0)


@pytest.mark.parametrize("kind", KINDS)
def test_a_head_is_loaded_by_the_first_request_that_drafts(pairs, kind):
    with Engine(model=pairs[kind, False][0], draft=pairs[kind, False][1], strategy="off") as engine:
        plain, drafted = (engine.generate(PROMPT, seed=1, max_tokens=9, draft_max=most) for most in (0, 2))
    assert (drafted.tokens, drafted.drafted > 0) == (plain.tokens, True)


@pytest.mark.parametrize("kind", KINDS)
def test_a_head_drafts_for_a_model_on_a_worker(pairs, kind, worker):
    with Engine(model=pairs[kind, False][0], draft=pairs[kind, False][1], rpc=worker.address) as engine:
        plain, drafted = (
            engine.generate(PROMPT, temperature=0, max_tokens=9, draft_max=most) for most in (0, 2)
        )
    assert (drafted.tokens, drafted.drafted > 0) == (plain.tokens, True)


@pytest.mark.parametrize(
    ("main", "kind", "changed", "words"),
    [
        ("qwen2", "EAGLE-3", {}, "cannot read the hidden states of qwen2"),
        ("gemma3", "DFlash", {}, "cannot read the hidden states of gemma3"),
        ("llama", "EAGLE-3", {}, "reads the layers [0, 1, 2], and that model has only 0 to 1"),
        ("qwen3", "EAGLE-3", {"target_hidden_size": 512}, "states of 512 numbers"),
        ("llama", "MTP", {}, "it is for qwen35, not llama"),
        ("gemma3", "assistant", {}, "it is for gemma4, not gemma3"),
        ("gemma4", "assistant", {"embedding_length_out": 512}, "states of 512 numbers"),
        ("gemma4", "assistant", {"attention.head_count_kv": 1}, "a cache of another shape"),
    ],
)
def test_a_head_that_does_not_fit_gets_a_sentence(tmp_path, main, kind, changed, words):
    pair = (
        "-m",
        architectures.write(tmp_path / "m.gguf", main),
        "-md",
        heads.write(tmp_path / "h.gguf", kind, changed=changed),
    )
    assert_refused(draftline("run", "Hi", *pair), words)
    checked = draftline("check", *pair, "--json")
    assert (checked.returncode, words in json.loads(checked.stdout)["checks"][0]["reason"]) == (2, True)


@pytest.mark.parametrize("kind", KINDS[1:])
def test_a_head_is_not_a_main_model(pairs, kind):
    with pytest.raises(InputError, match=f"is a trained head .{kind}"):
        Engine(model=pairs[kind, False][1])


def test_draft_auto_finds_a_head_in_the_file_or_beside_it(pairs, hub, tmp_path):
    def chosen(model):
        done = draftline("run", "Hi", "-m", model, "-md", "auto", "-n", 4, "--draft-max", 2, "--json")
        assert json.loads(done.stdout)["drafters"]["model"]["drafted"]
        return done.stderr

    assert "chose the MTP head inside main.gguf" in chosen(pairs["MTP inside", False][0])
    main, eagle = pairs["EAGLE-3", False]
    files = {
        "big-Q4_K_M.gguf": main,
        "eagle3-big-Q8_0.gguf": eagle,
        "mtp-big-Q8_0.gguf": pairs["MTP", False][1],
    }
    hub.add("o/m", files)
    assert "chose the EAGLE-3 head eagle3-big-Q8_0.gguf" in chosen("o/m")
    assert hub.downloads() == ["big-Q4_K_M.gguf", "eagle3-big-Q8_0.gguf"]
    hub.requests.clear()
    assert ("EAGLE-3" in chosen("o/m"), hub.requests) == (True, [])
    for name, path in (files | {"dflash-other-Q8_0.gguf": pairs["DFlash", False][1]}).items():
        (tmp_path / name).symlink_to(path)
    assert "chose the EAGLE-3 head" in chosen(tmp_path / "big-Q4_K_M.gguf")
    assert (
        "head eagle3-big-Q8_0.gguf fits"
        in json_of("check", "-m", "o/m", "-md", "auto")["checks"][0]["reason"]
    )
