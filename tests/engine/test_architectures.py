"""Each architecture as main model and as draft, in the real llama.cpp."""

import numpy as np
import pytest

from draftline import Engine
from draftline.backend.solo import Solo
from draftline.models.header import read_model
from tests.rigs import architectures
from tests.rigs.architectures import NAMES, RECURRENT, WINDOW
from tests.rigs.clocks import flat_clock
from tests.rigs.slots import Text, cache_of

ASKED = {"seed": 3, "max_tokens": 4 * WINDOW}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("architectures")
    return {
        (name, role): architectures.write(folder / f"{name}-{role}.gguf", name, noise)
        for name in NAMES
        for role, noise in (("main", 0), ("draft", 0.1))
    }


def two_turns(engine, **options):
    engine.reset()
    messages = [{"role": "user", "content": "A first question, long enough for a checkpoint."}]
    first = engine.generate(messages, **ASKED, **options)
    # Not the same tokens as were written, so both models have to go back.
    messages += [{"role": "assistant", "content": first.text[:20]}, {"role": "user", "content": "And?"}]
    return first, engine.generate(messages, **ASKED, **options)


@pytest.mark.parametrize(
    ("main", "draft"),
    dict.fromkeys(pair for name in NAMES for pair in [(name, name), (name, "llama"), ("llama", name)]),
)
def test_drafting_gives_the_tokens_of_off_over_two_turns(files, kernels, main, draft):
    """A draft of the same architecture is often right. Another is rejected in nearly every round."""
    with Engine(model=files[main, "main"], draft=files[draft, "draft"], ctx_size=512) as engine:
        # On this clock the main model's pass costs the same at any width, so `auto` drafts all it can.
        flat_clock(engine)
        plain = two_turns(engine, strategy="off")
        # A recurrent model has snapshots for drafts of up to 8 tokens, and copies its state for longer ones.
        chains = (5, 20) if main == draft else (2, 9) if {main, draft} & {*RECURRENT} else (2,)
        tree = {"strategy": "auto", "draft_max": 30 if main == draft else 10}
        for options in (*({"draft_max": length} for length in chains), tree):
            replies = two_turns(engine, **options)
            assert [reply.tokens for reply in replies] == [reply.tokens for reply in plain]
            # By the second turn, `auto` may rightly have given up on a draft of another architecture.
            for reply in replies[:1] if options is tree and main != draft else replies:
                assert reply.drafters["model"]["drafted"] > reply.drafters["model"]["accepted"]
            assert main != draft or all(reply.accepted > 5 for reply in replies)
            assert replies[1].cached_tokens >= replies[0].prompt_tokens - 17


@pytest.mark.parametrize("name", NAMES)
def test_going_back_and_forth_gives_the_bits_of_reading_token_by_token(files, kernels, name):
    model, rng = Text(cache_of(files[name, "main"], kernels, 512)), np.random.default_rng(0)
    linear = Solo.load(files[name, "main"], context_size=512, threads=2, kernels=kernels)
    assert (
        model.cache.model.can_branch
        == (name not in RECURRENT)
        != read_model(files[name, "main"]).is_recurrent
    )
    history = rng.integers(0, 256, 50).tolist()
    expected = [linear.extend([token], at, 1)[0].copy() for at, token in enumerate(history)]
    widths = []
    for _ in range(40):
        draft = rng.integers(0, 256, 6).tolist()
        assert np.array_equal(model.score(history, 1, draft, range(6))[0], expected[-1])
        widths.append(model.width)
        for token in [*draft[: rng.integers(6)], int(rng.integers(256))]:
            expected.append(linear.extend([token], len(history), 1)[0].copy())
            history.append(token)
    assert max(widths[1:]) < 24


@pytest.mark.parametrize(("name", "has_snapshots"), [("lfm2", True), ("qwen35", True), ("mamba", False)])
def test_a_hybrid_goes_back_to_a_snapshot_and_reads_no_token_twice(files, kernels, name, has_snapshots):
    with Engine(model=files[name, "main"], draft=files["llama", "draft"], ctx_size=512) as engine:
        handle = engine.submit("A question.", draft_max=8, **ASKED)
        assert "".join(handle) == engine.generate("A question.", strategy="off", **ASKED).text
        assert handle.result().drafted > 4 * handle.result().accepted
        assert all(one.width == 1 + one.depth for one in handle.output.tally.passes[1:]) == has_snapshots
