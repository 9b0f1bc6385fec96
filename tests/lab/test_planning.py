import json

from lab.__main__ import app as lab
from tests.rigs import process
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


def test_the_stand_in_gpu_runs_the_engine_with_padding_and_lazy_copies(llama_source):
    options = "--vocabulary", 2000, "--tokens", 60, "--answers", 1, "--source", llama_source.parent, "--json"
    done = process.draftline("fast-device", *options, program=process.BENCH)
    assert done.returncode == 0, done.stderr
    for figures in json.loads(done.stdout).values():
        assert figures["tokens_per_round"] <= figures["main_rows_copied"] <= figures["tokens_per_round"] + 3
        assert figures["best_chain_without_overhead"] > 130  # So the draft's rows are the right ones.
