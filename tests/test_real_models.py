"""SmolLM2 360M and 135M, downloaded from Hugging Face and converted as a user's would be."""

import pytest

from draftline import Engine, Reporter
from draftline.lab.accuracy import divergences
from draftline.settings.resolve import resolve
from tests.rigs.process import draftline

MAIN, DRAFT = (f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("360M", "135M"))
LOG = "".join(f"Day {day}: the ferry left at {day % 12 + 1} with {day * 7} people.\n" for day in range(40))
PROMPTS = [
    "Explain how a bicycle stays upright.",
    "Write a Python function to reverse a list.",
    f"{LOG}Summarise this.",
]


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


def test_token_ids_are_those_of_the_published_tokenizer(pair):
    expected = "788 216 34 32 34 36 28 15486 46494 13223 114 119 3499 1885 33 28 34 37 32 30 8866 38063"
    tokens = pair.tokenize("In 2024, naïve 天 costs $1,250.\n\n  Done", raw=True)
    assert " ".join(map(str, tokens)) == expected


@pytest.mark.parametrize("temperature", [0, 0.8])
@pytest.mark.parametrize("prompt", PROMPTS, ids=["prose", "code", "long"])
def test_drafting_gives_the_tokens_of_off(pair, prompt, temperature):
    options = {"temperature": temperature, "seed": 11, "max_tokens": 48}
    auto, fixed, plain = (
        pair.generate(prompt, strategy=name, **options) for name in ("auto", "fixed", "off")
    )
    assert auto.tokens == fixed.tokens == plain.tokens
    assert fixed.accepted > fixed.drafted / 5


def test_the_kernels_are_as_close_to_f16_as_stock(pair):
    texts = []
    for prompt in PROMPTS[:2]:
        tokens = pair.tokenize(prompt) + pair.generate(prompt, seed=5, max_tokens=128).tokens
        texts.append((tokens, len(tokens)))
    (result,) = divergences(resolve(None, {"model": f"{DRAFT}:Q8_0"}), f"{DRAFT}:F16", [], texts, Reporter())
    assert 0 < result["kernels"] < 1.1 * result["stock"] < 0.05
