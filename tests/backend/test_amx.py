"""A build of llama.cpp whose AMX code crashes, and the header that prevents one."""

import platform
import subprocess
import sys
from pathlib import Path

import llama_cpp
import pytest

from draftline import Engine
from draftline.backend import amx

HEADER = Path(__file__).parents[2] / "scripts/tile_config.h"
LOADS_A_CONFIG = """
#include <immintrin.h>
void load(void) {
    unsigned char config[64] = {1};
    config[50] = 123;
    _tile_loadconfig(config);
}
"""


@pytest.mark.parametrize("crashes", [False, True])
def test_amx_is_tried_once_and_left_out_if_it_crashes(main_gguf, tmp_path, monkeypatch, caplog, crashes):
    tries = tmp_path / "tries"
    (trial := tmp_path / "trial.py").write_text(
        f"import signal\nprint(1, file=open({str(tries)!r}, 'a'), flush=True)\n"
        + "signal.raise_signal(signal.SIGILL)" * crashes
    )
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(amx, "_is_built", lambda: True)
    monkeypatch.setattr(amx, "_TRIAL", [sys.executable, trial])
    load, repacked = llama_cpp.llama_model_load_from_file, []

    def watched(path, parameters):
        repacked.append(parameters.use_extra_bufts)
        parameters.use_extra_bufts = False  # This machine's own build may be one that crashes.
        return load(path, parameters)

    monkeypatch.setattr(llama_cpp, "llama_model_load_from_file", watched)
    for _ in range(2):
        with Engine(model=main_gguf, kernels="off") as engine:
            assert engine.generate("Hi", max_tokens=3).generated_tokens == 3
    assert (repacked, tries.read_text()) == ([not crashes] * 2, "1\n")
    assert caplog.text.count("crashes in its AMX code") == crashes


def test_the_trial_passes_on_the_build_that_the_set_up_makes(tmp_path, monkeypatch):
    """On a CPU without AMX, the same calls run on llama.cpp's repacked weights."""
    monkeypatch.setattr(amx, "_is_built", lambda: True)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert not amx.is_broken(), "run: scripts/setup rebuild"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="AMX is Intel's")
def test_with_our_header_the_optimiser_keeps_the_whole_configuration():
    command = ["cc", "-O3", "-mamx-tile", "-include", HEADER, "-S", "-o", "-", "-x", "c", "-"]
    assert "123" in subprocess.check_output(command, input=LOADS_A_CONFIG, text=True)
