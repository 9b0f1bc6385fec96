"""What `auto` and `check` expect of a pair, given this machine's stored timings."""

from collections import Counter

import pytest

from draftline.placement import format_costs, kernel_choice
from draftline.placement.format_costs import WIDTHS, FormatCosts
from tests.rigs import tiny
from tests.rigs.in_process import json_of


@pytest.fixture
def drafting(kernels, main_gguf, tmp_path, monkeypatch):
    """Returns what `check` says of a draft with a `share` of the main model's bytes, in another format."""
    draft = tiny.write_gguf(tmp_path / "draft.gguf")

    def finding(share, errors=(1, 1)):
        def pass_bytes(header):
            return Counter({"Q8_0": int(share * 2**30)} if header.path == draft else {"Q4_K": 2**30})

        def costs_of(name, *_):
            ours = {width: errors[name == "Q8_0"] * 4e-11 * max(1, 0.5 + width / 8) for width in WIDTHS}
            slower = {width: 2 * seconds for width, seconds in ours.items()}
            return FormatCosts(ours, slower, slower)

        monkeypatch.setattr(kernel_choice, "pass_bytes", pass_bytes)
        monkeypatch.setattr(format_costs, "costs_of", costs_of)
        checks = json_of("check", "-m", main_gguf, "-md", draft)["checks"]
        return next((one["status"], one["reason"]) for one in checks if one["name"] == "drafting")

    return finding


def test_check_says_whether_the_draft_model_will_be_used_and_why(drafting):
    status, reason = drafting(0.1)
    assert (status, "each adds 10% to a pass to make" in reason, "times as fast" in reason) == (
        "ok",
        True,
        True,
    )
    status, reason = drafting(0.9)
    assert (status, "each adds 90% to a pass to make" in reason, "unused" in reason) == (
        "warning",
        True,
        True,
    )


@pytest.mark.parametrize("errors", [(1000, 1), (1, 1000), (0.001, 1000), (1000, 0.001)])
def test_formats_that_were_timed_under_different_loads_give_the_same_expectation(drafting, errors):
    assert drafting(0.1, errors) == drafting(0.1)
