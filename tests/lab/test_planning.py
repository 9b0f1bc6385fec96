from lab.__main__ import app as lab
from tests.rigs.in_process import json_of


def test_overhead_is_timed_at_the_widths_that_each_machine_gets():
    result = json_of("overhead", "--vocabulary", 2000, "-n", 60, app=lab)
    for context in ("100", "8000"):
        widths = [result[machine][context]["rows_per_round"] for machine in ("plain", "CPU", "GPU", "disk")]
        assert 1 == widths[0] < widths[1] < widths[2] < widths[3]
        assert all(own[context]["milliseconds_per_round"] > 0 for own in result.values())


def test_a_flat_cost_is_planned_for_without_being_waited_for(kernels, main_gguf, draft_gguf, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("Hello\n")
    pair = ("-m", main_gguf, "-md", draft_gguf, "-t", 1)
    result = json_of("flat", prompts, *pair, "-n", 150, "--seed", 1, "--seconds", 3600, app=lab)
    assert 3600 < result["seconds"] < 3700
    assert result["width"] > 50
    assert result["tokens_per_pass"] > 2
