"""Nothing falls back to the CPU, and no cache is copied or larger, where that is not so in llama-server.

`llama_server.json` has its figures on Mesa's software driver. To compare on another GPU, or to record them
again, name a llama-server with the same backend in LLAMA_SERVER.
"""

import json
import os
import re
import time
from pathlib import Path

import pytest

from draftline.bench import peer
from draftline.settings.schema import Settings
from tests.rigs.process import draftline

RECORDED = Path(__file__).with_name("llama_server.json")
PROMPT = "A prompt that is long enough to be read in a wide pass."
CASES = [
    *((name, "-ngl 99") for name in ("llama", "gemma3", "gemma4", "qwen3moe", "qwen35", "lfm2")),
    ("llama", "-ngl 2"),
    ("llama", "-ngl 99 -ctk q8_0 -ctv q8_0"),
    ("qwen35", "-ngl 2"),
    ("qwen3moe", "-ngl 99 --n-cpu-moe 1"),
]


def figures(log):
    """From the log of one context, with ggml's scheduler describing each graph that it splits."""
    log = re.sub(r"\d+\.\d\d\.\d{3}\.\d{3} [DIWE] ", "", log)
    graphs = [re.findall(r"## SPLIT #\d+: (\w+)(.*)", one) for one in re.split(r"(?=## SPLIT #0)", log)[1:]]
    sizes = re.findall(r"(?!CPU|\w+_Host)\b[A-Z]\w+ +(model|KV|RS|compute) buffer size = +([\d.]+) MiB", log)
    megabytes = {kind: 0.0 for kind, _ in sizes}
    for kind, size in sizes:
        # A sliding window has a cache of its own. Working memory is only ever reserved anew.
        megabytes[kind] = float(size) + (megabytes[kind] if kind == "KV" else 0)
    return {
        "most_splits": max(map(len, graphs)),
        "most_on_the_cpu": max(sum(backend == "CPU" for backend, _ in one) for one in graphs),
        "caches_copied": sorted({*re.findall(r"\[(cache_\w+)", str(graphs))}),
        "megabytes": megabytes,
    }


def of_llama_server(program, options, log):
    command = [program, *options, "-np", "1", "--fit", "off", "-v", "--log-file", log]
    with peer.running(
        "llama-server", [*map(str, command)], Settings(seed=1), lambda _: [*PROMPT.encode()]
    ) as server:
        server.run("", 8)
        time.sleep(0.5)  # Its log is written by another thread.
    return figures(log.read_text(errors="replace"))


@pytest.mark.parametrize(("name", "placed"), CASES)
def test_splits_and_buffers(pair_of, gpu, kernels, monkeypatch, tmp_path, name, placed):
    monkeypatch.setenv("GGML_SCHED_DEBUG", "1")
    options, case = ("-m", pair_of(name)["model"], "-c", 2048, *placed.split()), f"{name} {placed}"
    recorded = json.loads(RECORDED.read_text())
    if program := os.environ.get("LLAMA_SERVER"):
        recorded[case] = of_llama_server(program, options, tmp_path / "log")
    if "llvmpipe" in gpu.label:
        lines = ",\n".join(f'"{key}": {json.dumps(one)}' for key, one in recorded.items())
        if program:
            RECORDED.write_text(f"{{\n{lines}\n}}\n")
    elif not program:
        pytest.skip("the recorded figures are another GPU's: set LLAMA_SERVER")
    # Repeats and phrases make chains and trees of many widths, with no second context.
    done = draftline(
        "run", PROMPT, *options, "--temp", 0, "-n", 60, "--draft-max", 7, "--strategy", "auto", "-v"
    )
    assert done.returncode == 0, done.stderr
    ours, theirs = figures(done.stderr), recorded[case]
    assert ours["most_splits"] <= theirs["most_splits"]
    assert ours["most_on_the_cpu"] <= theirs["most_on_the_cpu"]
    assert {*ours["caches_copied"]} <= {*theirs["caches_copied"]}
    assert ours["megabytes"].keys() == theirs["megabytes"].keys()
    for kind, size in ours["megabytes"].items():
        # Beside a recurrent state, we keep a snapshot for each of eight drafted tokens. The log rounds.
        assert size <= (9 if kind == "RS" else 1.05) * (theirs["megabytes"][kind] + 0.005), kind
