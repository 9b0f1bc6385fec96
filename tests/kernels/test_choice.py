"""`--kernels auto`, on made-up costs: no test depends on how fast this machine is."""

import itertools
import math
import time
from pathlib import Path
from unittest.mock import Mock

import pytest

from draftline import Engine, Reporter
from draftline.errors import InputError
from draftline.models.header import Header, Matrix
from draftline.placement import draft_quant, format_costs, kernel_choice, siblings
from draftline.placement.format_costs import WIDTHS, FormatCosts
from draftline.settings.schema import Settings

GB = 2**30


def cost(one, five):
    return {width: one + (five - one) * (width - 1) / 4 for width in WIDTHS}


WINS = FormatCosts(kernels=cost(1, 1.3), stock=cost(1.2, 3), stock_unpacked=cost(1.5, 6))
LOSES = FormatCosts(kernels=cost(1, 1.3), stock=cost(0.9, 1), stock_unpacked=cost(1.5, 6))
WINS_ONLY_WIDE = WINS._replace(stock=cost(0.8, 3))


def header(*matrices, **numbers):
    metadata = {"general.architecture": b"a"} | {f"a.{key}": value for key, value in numbers.items()}
    return Header(
        Path("m.gguf"), metadata, {f"blk.{i}": Matrix(*matrix) for i, matrix in enumerate(matrices)}
    )


@pytest.mark.parametrize(
    ("model", "costs", "pays"),
    [
        (header(("Q4_K", GB, False)), WINS, True),
        (header(("Q4_K", GB, False)), LOSES, False),
        (header(("Q4_K", GB, False)), WINS_ONLY_WIDE, True),
        (header(("Q4_K", GB, False), ("NVFP4", GB // 4, False)), WINS, True),
        (header(("Q4_K", GB, False), ("NVFP4", GB, False)), WINS, False),
        (
            header(("Q4_K", GB, False), ("NVFP4", 8 * GB, True), expert_count=8, expert_used_count=2),
            WINS,
            False,
        ),
        (
            header(("Q4_K", GB, False), ("NVFP4", 8 * GB, True), expert_count=64, expert_used_count=2),
            WINS,
            True,
        ),
        (
            header(("Q4_K", GB, False), ("MXFP4", 8 * GB, True), expert_count=8, expert_used_count=2),
            WINS,
            True,
        ),
        (header(("Q4_K", 1000, False)), None, True),
        (header(("Q4_K", GB, False)), None, True),
        (header(("Q4_K", GB, False), ("type 99", 2 * GB, False)), None, False),
    ],
)
def test_the_faster_side_is_chosen(monkeypatch, model, costs, pays):
    monkeypatch.setattr(format_costs, "costs_of", lambda *_: costs)
    assert kernel_choice.pays(model, None, 2, Reporter()) is pays


def test_embeddings_count_only_if_the_output_shares_them():
    model = header()
    model.matrices["token_embd.weight"] = Matrix("Q6_K", 5, False)
    assert kernel_choice.pass_bytes(model) == {"Q6_K": 5}
    model.matrices["output.weight"] = Matrix("F16", 7, False)
    assert kernel_choice.pass_bytes(model) == {"F16": 7}


def test_a_model_that_stock_runs_faster_gets_stock_unless_told(
    kernels, monkeypatch, main_gguf, draft_gguf, notes
):
    monkeypatch.setattr(kernel_choice, "_SMALL_MODEL", 0)
    monkeypatch.setattr(format_costs, "costs_of", lambda *_: LOSES)
    for mode, used in (("auto", False), ("on", True)):
        with Engine(model=main_gguf, draft=draft_gguf, kernels=mode, reporter=notes) as engine:
            assert engine.generate("Hi", max_tokens=2).kernels is used
    (note,) = notes.all
    assert "would not make it faster" in note


@pytest.mark.parametrize("name", ["Q4_K", "NVFP4"])
def test_a_format_is_measured_once(kernels, monkeypatch, name):
    monkeypatch.setattr(format_costs, "_REPEATS", 1)
    monkeypatch.setattr(format_costs.FreeCpus, "count", lambda _: 2)
    monkeypatch.setattr(format_costs, "_ERRATIC", math.inf)
    first = format_costs.costs_of(name, kernels, 2, Reporter())
    assert all(seconds > 0 for side in first for seconds in side.values())
    monkeypatch.setattr(format_costs, "time_pass", lambda *_: pytest.fail("measured again"))
    assert format_costs.costs_of(name, kernels, 2, Reporter()) == first


@pytest.mark.parametrize(
    ("name", "free", "seconds"),
    [("Q5_0", 1, [1]), ("Q5_1", None, [1, 9, 9, 9, 9])],
    ids=["a core is taken", "passes stall"],
)
def test_timings_from_a_busy_machine_are_not_used_and_are_taken_again(
    kernels, main_gguf, monkeypatch, name, free, seconds
):
    def costs(free, seconds):
        turns = itertools.cycle(seconds)
        monkeypatch.setattr(format_costs.FreeCpus, "count", lambda _: free)
        monkeypatch.setattr(format_costs, "time_pass", lambda *_: next(turns))
        return format_costs.costs_of(name, kernels, 2, Reporter())

    monkeypatch.setattr(format_costs, "_write_stand_in", lambda path, _: path.symlink_to(main_gguf))
    monkeypatch.setattr(format_costs.os, "cpu_count", lambda: 2)
    assert costs(free, seconds) is None
    assert costs(2, [1]) is None
    later = time.time() + 601
    monkeypatch.setattr(time, "time", lambda: later)
    assert costs(2, [1]).kernels[1] > 0


@pytest.mark.parametrize(("four_bit_cost", "wins"), [(1, True), (1.9, False)], ids=["memory", "unpacking"])
def test_a_four_bit_draft_is_chosen_only_where_its_steps_are_cheaper(
    kernels, monkeypatch, four_bit_cost, wins
):
    def costs_of(name, *_):
        return WINS._replace(kernels=cost(four_bit_cost, 3)) if name == "Q4_0" else WINS

    monkeypatch.setattr(format_costs, "costs_of", costs_of)
    main, draft = header(("Q4_K", 5 * GB, False)), header(("Q8_0", GB, False))
    assert draft_quant.four_bits_win(main, draft, Settings(), Reporter()) is wins
    assert not draft_quant.four_bits_win(header(("Q4_K", 80 * GB, False)), draft, Settings(), Reporter())


@pytest.mark.parametrize(
    ("gigabytes", "costs", "options", "is_sought"),
    [
        (2, WINS, {}, False),
        (4, WINS, {}, True),
        (4, WINS._replace(kernels=cost(1, 3.5)), {}, False),
        (4, WINS, {"kernels": "off"}, False),
        (8, WINS, {"kernels": "off"}, True),
    ],
)
def test_another_familys_model_is_sought_only_where_it_should_pay(
    kernels, monkeypatch, gigabytes, costs, options, is_sought
):
    monkeypatch.setattr(format_costs, "costs_of", lambda *_: costs)
    monkeypatch.setattr(siblings, "_find", find := Mock(side_effect=InputError("It is not there.")))
    main, reporter = header(("Q8_0", gigabytes * GB, False)), Mock()
    main.metadata["tokenizer.ggml.pre"] = b"smaug-bpe"
    assert siblings.choose_draft(main, Settings(offline=True, **options), reporter) is None
    assert (find.called, "repeated text alone" in reporter.note.call_args[0][0]) == (is_sought, not is_sought)
