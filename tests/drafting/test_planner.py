"""`auto` on scripted models and a fake clock. A plain pass takes a second, so plain speed is 1."""

import itertools
import math

import numpy as np
import pytest

from draftline import Engine
from draftline.decoding.acceptance import RULES
from draftline.decoding.sampler import Sampler
from draftline.drafting.cost_model import CostModel, roofline
from draftline.drafting.planner_state import Priors
from draftline.placement.format_costs import WIDTHS
from tests.rigs.scripted import PROMPT, Rig, ScriptedModel, by_hand, chaotic, digest, nearly, reciting

MAIN = chaotic(size=2000)
LONG_PROMPT = list(range(1000, 1040))
COSTS = {
    "flat": lambda width: 1,
    "gentle": lambda width: 1 + (width - 1) / 25,
    "knee": lambda width: max(1, width / 4),
    "steep": lambda width: 1 + (width - 1) / 3,
}


def right(share_at):
    """A draft that is right that often at each position, and no surer when it is."""
    return lambda history: (
        MAIN if digest(history) % 100 < 100 * share_at(len(history)) else chaotic(9, 2000)
    )(history)


def rig_of(draft, cost=COSTS["gentle"], draft_share=0.06, **draft_options):
    sizes = {"vocab_size": 2000, "context_size": 2048}
    draft_options = sizes | {"cost": lambda width: draft_share * COSTS["gentle"](width)} | draft_options
    return Rig(ScriptedModel(MAIN, cost=cost, **sizes), draft and ScriptedModel(draft, **draft_options))


def measured(rig):
    """As a new process is: it has this machine's timings, and knows nothing else of the pair."""
    curves = ({width: model.cost(width) for width in WIDTHS} for model in (rig.main, rig.draft))
    rig.planner.start_from(Priors(*curves, rig.draft.cost(1) / rig.main.cost(1)))
    return rig


def run(rig, n, strategy="auto", **options):
    """Returns the speed between two places in the reply, by default its ends."""
    times = []

    def timed(row, sampler):
        times.append(rig.clock())
        return RULES[options.get("accept", "exact")](0)(row, sampler)

    rig.reply(LONG_PROMPT, n=n, strategy=strategy, rule=timed, **options)
    return lambda start=0, end=n - 1: (end - start) / (times[end] - times[start])


def best_fixed(make_rig, n, lengths=(1, 2, 3, 4, 7, 12), **options):
    return max(1, *(run(make_rig(), n, "fixed", draft_max=length, **options)() for length in lengths))


REJECTION = {"accept": "rejection", "sampler": Sampler(seed=1, temperature=0.3, top_k=40)}
RULE = pytest.mark.parametrize("rule", [{}, REJECTION], ids=["exact", "rejection"])


def close(history):
    """Like a real draft: it is surer when it is right, and where its first guess fails the second may not."""
    return MAIN(history) + chaotic(98, 2000)(history).clip(-9) / 4


@pytest.mark.parametrize("cost", ["gentle", "knee", "steep"])
@pytest.mark.parametrize(
    ("draft", "share", "share_untimed"),
    [
        (close, 0.97, 0.97),
        (nearly(MAIN), 0.97, 0.97),
        (right(lambda _: 0.5), 0.95, 0.95),
        (right(lambda _: 0.9), 0.92, 0.85),
    ],
    ids=["close", "near", "0.5", "0.9"],
)
def test_it_keeps_up_with_the_best_fixed_length_within_its_first_reply(draft, share, share_untimed, cost):
    """With no timings, as on a GPU, its first rounds go to finding out what a pass costs."""
    best = best_fixed(lambda: rig_of(draft, COSTS[cost]), 300)
    assert run(measured(rig_of(draft, COSTS[cost])), 300)() > share * best
    assert run(rig_of(draft, COSTS[cost]), 300)() > share_untimed * best


def test_with_timings_its_first_rounds_are_already_narrow_or_wide():
    steep, gentle = (measured(rig_of(close, COSTS[cost])) for cost in ("steep", "gentle"))
    for rig in (steep, gentle):
        run(rig, 30)
    assert 1.5 * sum(steep.main.widths[1:5]) < sum(gentle.main.widths[1:5])


def test_timings_that_no_longer_hold_are_unlearnt():
    rig = measured(rig_of(close, COSTS["gentle"]))
    rig.main.cost = lambda width: 3 * COSTS["steep"](width)
    assert run(rig, 300)(100) > 0.95 * run(rig_of(close, rig.main.cost), 300)(100)


def test_a_tree_beats_any_chain_where_a_second_guess_is_often_right():
    assert run(rig_of(close), 200)() > 1.1 * best_fixed(lambda: rig_of(close), 200)


@pytest.mark.parametrize(
    ("cost", "n", "narrowest", "widest"),
    [("steep", 300, 2, 5), ("gentle", 100, 6, 24), ("flat", 100, 200, 256)],
)
def test_the_tree_grows_with_what_a_pass_can_take_for_free(cost, n, narrowest, widest):
    rig = rig_of(close, COSTS[cost], draft_share=0.002)
    run(rig, n)
    assert narrowest <= np.median(rig.main.widths[1:]) <= widest


@RULE
@pytest.mark.parametrize("cost", ["gentle", "steep"])
@pytest.mark.parametrize(
    ("share", "draft_share"), [(0, 0.06), (0, 1), (0.8, 1)], ids=["useless", "both", "slow"]
)
def test_a_draft_that_loses_is_paused(share, draft_share, cost, rule):
    rig = rig_of(right(lambda _: share), COSTS[cost], draft_share)
    assert run(rig, 300, **rule)(2) >= 0.97  # The first round includes the draft's reading of the prompt.
    assert rig.draft.seconds < 0.04 * rig.main.seconds


@RULE
def test_drafting_pauses_and_resumes_within_a_reply(rule):
    def make_rig():
        return rig_of(right(lambda at: 0.1 if 340 <= at < 640 else 0.9), draft_share=0.15)

    speed, best = run(make_rig(), 1000, **rule), run(make_rig(), 1000, "fixed", draft_max=6, **rule)
    assert speed(0, 300) > 0.9 * best(0, 300) > 2
    assert speed(350, 600) > 0.97 > 0.6 > best(350, 600)
    assert speed(700) > 0.9 * best(700) > 2


@RULE
@pytest.mark.parametrize("share", [0.4, 0.8, 0.97])
@pytest.mark.parametrize(
    "cost",
    [
        lambda width: 1 if width == 1 else 5 * math.ceil(width / 8),
        lambda width: 1 if width == 1 else 1 + width / 20 + (3 if width % 4 else 0),
        lambda width: 1 + (width - 1) / 20 + (width - 1) % 4,
    ],
    ids=["step", "cheap at fours", "sawtooth"],
)
def test_it_never_settles_on_a_losing_width(cost, share, rule):
    speed = run(rig_of(right(lambda _: share), cost), 900, **rule)
    assert speed(500) >= 0.95


@pytest.mark.parametrize("stalled", [0, 1, 2, 3, 20])
@pytest.mark.parametrize("model", ["main", "draft"])
def test_the_plan_recovers_from_a_stalled_pass(model, stalled):
    calm, rig = rig_of(right(lambda _: 0.8)), rig_of(right(lambda _: 0.8))
    cost, passes = getattr(rig, model).cost, itertools.count()
    getattr(rig, model).cost = lambda width: cost(width) + 20 * (next(passes) == stalled)
    start = 20 + 5 * stalled  # After the stall, even if the rounds before it went well.
    assert run(rig, 220)(start, start + 80) > 0.9 * run(calm, 220)(start, start + 80)


def test_noise_and_a_machine_that_slows_down_do_not_mislead_it():
    rng, passes = np.random.default_rng(0), itertools.count()
    noisy = rig_of(
        nearly(MAIN),
        lambda width: COSTS["gentle"](width) * rng.lognormal(0, 0.15) * (1 + (next(passes) > 30)),
    )
    calm = rig_of(nearly(MAIN), lambda width: 2 * COSTS["gentle"](width))
    assert run(noisy, 500)(200) > 0.9 * run(calm, 500)(200)


def test_a_change_of_pace_is_not_blamed_on_the_width_that_met_it():
    """The pace halves, as it does when another program takes the core's second hardware thread."""
    costs = CostModel(shape={width: COSTS["steep"](width) for width in WIDTHS})
    for width, pace in [(2, 1)] * 5 + [(4, 2)] * 3:
        costs.record(width, pace * COSTS["steep"](width))
    assert [costs.plain_seconds * costs.of(width) for width in (2, 3, 4)] == pytest.approx(
        [8 / 3, 10 / 3, 4], rel=0.1
    )


@pytest.mark.parametrize("cost", COSTS)
def test_noisy_timings_are_smoothed_towards_the_true_curve(cost):
    true = np.array([COSTS[cost](width) for width in WIDTHS])
    noisy = true * np.resize([1.2, 0.85, 0.85, 1.2], len(WIDTHS))
    smooth = np.array([*roofline(dict(zip(WIDTHS, noisy, strict=True))).values()])
    assert all(np.diff(smooth) >= 0)
    assert np.std(np.log(smooth / true)) < np.std(np.log(noisy / true)) / 2


def test_expecting_steep_costs_spares_the_first_rounds_a_wide_tree(main_gguf):
    with Engine(model=main_gguf, kernels="off") as engine:
        slope = engine._pair.planner.slope
    told, untold = (rig_of(close, COSTS["steep"]) for _ in range(2))
    told.planner.slope = slope
    told.forget()
    for rig in (told, untold):
        run(rig, 30)
    assert max(told.main.widths[1:6]) < max(untold.main.widths[1:6])


def test_a_draft_model_whose_context_is_full_costs_nothing():
    assert run(rig_of(right(lambda _: 0.8), context_size=60), 200)(30) >= 0.97


def test_a_copy_is_drafted_at_length_with_no_draft_model():
    text = np.random.default_rng(0).integers(3, 256, 300).tolist()
    edited = [7 if at % 100 == 50 else token for at, token in enumerate(text)]
    reply = Rig(reciting([*text, *edited]), context_size=1024).reply([*PROMPT, *text], n=300, strategy="auto")
    assert (reply.tokens, reply.tokens_per_second > 6) == (edited, True)
    assert reply.drafters["repeats"]["accepted"] > 250


def test_phrases_outlive_a_request_until_they_are_forgotten():
    rig = rig_of(None)
    first, second = (rig.reply(LONG_PROMPT, n=100, strategy="auto", drafters=("phrases",)) for _ in range(2))
    rig.forget()
    third = rig.reply(LONG_PROMPT, n=100, strategy="auto", drafters=("phrases",))
    assert second.drafters["phrases"]["accepted"] > 80 > 5 > first.accepted
    assert (third.drafters, third.cached_tokens) == (first.drafters, 0)
    assert third.tokens == second.tokens == by_hand(MAIN, 100, prompt=LONG_PROMPT)


@RULE
def test_the_shape_of_a_draft_can_be_limited(rule):
    rig = rig_of(nearly(MAIN), COSTS["flat"])
    run(rig, 200, draft_max=6, draft_min=5, **rule)
    assert {6, 7} >= set(rig.main.widths[1:]) - {1} != set()
    assert rig_of(nearly(MAIN)).reply(n=50, strategy="auto", draft_p_min=1, **rule).drafters.keys() <= {
        "repeats",
        "phrases",
    }


def batch_rate(requests, cost, strategy, **options):
    """Returns tokens a second, and the rig."""
    rig = measured(rig_of(close, cost))
    answers = [
        rig.queue([*LONG_PROMPT[:3], at], n=120, strategy=strategy, **options) for at in range(requests)
    ]
    rig.run()
    return sum(answer.result().generated_tokens for answer in answers) / rig.clock(), rig


@pytest.mark.parametrize("cost", ["gentle", "knee"])
@pytest.mark.parametrize("requests", [2, 4, 16])
def test_a_batch_is_as_fast_as_with_the_best_fixed_length_or_none(requests, cost):
    ways = [("off", None), ("fixed", 1), ("fixed", 2), ("fixed", 4)]
    best = max(batch_rate(requests, COSTS[cost], name, draft_max=length)[0] for name, length in ways)
    assert batch_rate(requests, COSTS[cost], "auto")[0] > 0.95 * best


def test_width_goes_to_drafts_while_it_is_free_and_to_requests_once_it_is_not():
    few, many = (batch_rate(requests, COSTS["knee"], "auto")[1] for requests in (2, 16))
    assert np.median(few.main.widths) > np.median(few.main.batch_sizes) == 2
    assert np.median(many.main.widths) == np.median(many.main.batch_sizes) >= 8
    assert many.draft.seconds < 0.02 * many.main.seconds


def test_the_passes_of_the_draft_model_are_shared():
    for strategy in ("auto", "fixed"):
        assert max(batch_rate(4, COSTS["gentle"], strategy)[1].draft.batch_sizes[1:]) == 4


def test_a_second_model_drafter_is_used_if_it_pays_and_the_first_is_paused_if_not():
    sizes = {"vocab_size": 2000, "context_size": 2048}
    main, useless, good = (
        ScriptedModel(script, cost=lambda width, share=share: share * COSTS["gentle"](width), **sizes)
        for script, share in [(MAIN, 1), (right(lambda _: 0), 0.06), (close, 0.06)]
    )
    rig = Rig(main, useless, others={"second": good})
    reply = rig.reply(LONG_PROMPT, n=300, strategy="auto")
    assert reply.tokens == by_hand(MAIN, 300, prompt=LONG_PROMPT)
    assert reply.tokens_per_second > 0.9 * run(rig_of(close), 300)() > 1.5
    assert useless.seconds < 0.2 * good.seconds


def test_phrases_guess_only_while_no_draft_model_does():
    def phrases_drafted(rig, **options):
        replies = [rig.reply(LONG_PROMPT, n=25, strategy="auto", **options) for _ in range(2)]
        return replies[1].drafters.get("phrases", {}).get("drafted", 0)

    assert phrases_drafted(rig_of(nearly(MAIN), COSTS["flat"])) == 0
    assert phrases_drafted(rig_of(nearly(MAIN), COSTS["flat"]), drafters=("model", "phrases")) > 0


@pytest.mark.parametrize("on_gpu", [True, False])
def test_on_a_gpu_a_draft_is_not_timed_against_a_plain_pass_that_was_guessed_from_the_prompt(on_gpu):
    """Where passes are flat, that guess is a third of the truth, so the draft seems three times as slow."""
    sizes = {"vocab_size": 2000, "context_size": 2048}
    rig = Rig(ScriptedModel(MAIN, **sizes), ScriptedModel(close, cost=lambda width: 0.2, **sizes))
    rig.planner.start_from(Priors(on_gpu=on_gpu))
    steps = []
    rig.planner.state.drafters["model"].costs.record = lambda width, time: steps.append(time)
    run(rig, 30)
    assert (max(steps) < 0.3) == on_gpu
