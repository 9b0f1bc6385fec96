"""SmolLM2 360M and 135M, downloaded from Hugging Face and converted as a user's would be."""

import pytest

from draftline import Engine, Reporter
from draftline.settings.resolve import resolve
from lab.__main__ import app as lab
from lab.accuracy import divergences
from tests.rigs import in_process
from tests.rigs.clocks import counted_clock
from tests.rigs.process import draftline, json_of

MAIN, DRAFT = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("360M", "135M"))
LOG = "".join(f"Day {day}: the ferry left at {day % 12 + 1} with {day * 7} people.\n" for day in range(40))
PROMPTS = [
    "Explain how a bicycle stays upright.",
    "Write a Python function to reverse a list.",
    f"{LOG}Summarise this.",
]

pytestmark = pytest.mark.usefixtures("real_models")


@pytest.fixture(scope="module")
def pair(kernels):
    with Engine(model=f"{MAIN}:Q8_0", draft=DRAFT, ctx_size=1024, kernels="on") as engine:
        yield engine


def test_the_command_answers_a_question_from_a_pipe(pair):
    pair_flags = ("-m", f"{MAIN}:Q8_0", "-md", DRAFT, "--temp", 0, "-n", 40)
    done = draftline(
        "run", "What is the parrot's name?", *pair_flags, stdin=b"My parrot is called Quentin.\n"
    )
    assert done.returncode == 0
    assert "Quentin" in done.stdout
    assert "tokens/s, drafted" in done.stderr


def test_a_second_command_about_a_document_reads_only_its_question(pair):
    def ask(question, *flags):
        pair_flags = ("-m", f"{MAIN}:Q8_0", "-md", DRAFT, "--temp", 0, "-n", 16)
        return json_of("run", question, *pair_flags, *flags, stdin=LOG.encode() * 2)

    questions = ("How many took it on day 5?", "When did it leave on day 3?", "How many took it on day 5?")
    cold, other, again = map(ask, questions)
    assert (cold["cached_tokens"], again["tokens"]) == (0, cold["tokens"])
    assert other["cached_tokens"] > other["prompt_tokens"] - 64 > 1000


def test_rows_that_share_passes_have_the_tokens_that_they_have_alone(pair):
    asked = [
        (prompt, {"seed": seed, "temperature": seed % 2, "max_tokens": 24})
        for seed in range(2)
        for prompt in PROMPTS
    ]
    together = [answer.result() for answer in [pair.submit(prompt, **options) for prompt, options in asked]]
    alone = [pair.generate(prompt, strategy="off", **options) for prompt, options in asked]
    assert [reply.tokens for reply in together] == [reply.tokens for reply in alone]


def test_token_ids_are_those_of_the_published_tokenizer(pair):
    expected = "788 216 34 32 34 36 28 15486 46494 13223 114 119 3499 1885 33 28 34 37 32 30 8866 38063"
    tokens = pair.tokenize("In 2024, naïve 天 costs $1,250.\n\n  Done", raw=True)
    assert " ".join(map(str, tokens)) == expected


@pytest.mark.parametrize("temperature", [0, 0.8])
@pytest.mark.parametrize("prompt", PROMPTS, ids=["prose", "code", "long"])
def test_drafting_gives_the_tokens_of_off(pair, prompt, temperature):
    options = {"temperature": temperature, "seed": 11, "max_tokens": 32}
    auto, fixed, plain = (
        pair.generate(prompt, strategy=name, **options) for name in ("auto", "fixed", "off")
    )
    assert auto.tokens == fixed.tokens == plain.tokens
    assert auto.repeatable
    assert fixed.accepted > fixed.drafted / 5


def test_auto_drafts_with_the_model_when_its_steps_are_cheap(pair):
    """The 135M is over a third of the 360M, so on a real clock `auto` may rightly leave it out."""
    with Engine(model=f"{MAIN}:Q8_0", draft=DRAFT, ctx_size=512, kernels="on") as engine:
        counted_clock(engine, lambda width: 1 + width / 10)
        reply = engine.generate(PROMPTS[0], temperature=0, max_tokens=64)
    assert reply.drafters["model"]["accepted"] > 20


@pytest.mark.parametrize(
    "prompt",
    [
        PROMPTS[0],
        "Erkläre auf Deutsch, warum die Blätter im Herbst gelb werden.",
        "请用中文介绍一下长城的历史。",
    ],
    ids=["English", "German", "Chinese"],
)
def test_the_short_list_of_output_rows_keeps_the_text_and_the_tokens_a_pass(pair, monkeypatch, prompt):
    options = {"temperature": 0, "max_tokens": 128, "draft_max": 3}
    pair.reset()
    short = pair.generate(prompt, **options)
    source = pair._pair.planner.sources["model"]
    source.likely.score_all()
    monkeypatch.setattr(source, "likely", None)
    whole = pair.generate(prompt, **options)
    assert short.tokens == whole.tokens
    assert whole.rounds / short.rounds >= 0.95


def test_the_kernels_are_as_close_to_f16_as_stock(pair):
    texts = []
    for prompt in PROMPTS[:2]:
        tokens = pair.tokenize(prompt) + pair.generate(prompt, seed=5, max_tokens=64).tokens
        texts.append((tokens, len(tokens)))
    (result,) = divergences(resolve(None, {"model": f"{DRAFT}:Q8_0"}), f"{DRAFT}:F16", [], texts, Reporter())
    assert 0 < result["kernels"] < 1.1 * result["stock"] < 0.05


def test_a_layer_has_eight_barriers_however_many_requests_share_the_pass(kernels):
    asked = ("barriers", "-m", f"{DRAFT}:Q8_0", "--context", 130, "--repeats", 1, "-t", 4)
    results = in_process.json_of(*asked, app=lab).values()
    (barriers,) = {result["barriers"] for result in results}
    assert barriers // 30 == 8
    assert all(
        0 < one["least_share"] <= 1 / 4 <= one["most_share"] and 0 < one["busy"] <= 1 for one in results
    )
