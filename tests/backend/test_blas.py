"""ggml's BLAS backend, the default on a Mac, built here against OpenBLAS."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.rigs import tiny
from tests.rigs.instruction_sets import need
from tests.rigs.process import draftline, json_of

WITH_BLAS = """
import contextlib, ctypes, os
from draftline.__main__ import main
from draftline.backend import devices, library

library.start()
load = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)(("ggml_backend_load", library.ggml()))
assert load(os.fsencode(os.environ["BLAS"]))
assert library.has("backend_blas_init")  # As in a portable build, libllama does not lead to this library.
if os.environ["UNGUARDED"]:
    devices.without_accelerators = contextlib.nullcontext
main()
"""


@pytest.fixture(scope="module")
def blas(llama_source, tmp_path_factory):
    need([*Path("/usr/include").glob("*/openblas_config.h")], "libopenblas-dev")
    ggml, built = llama_source / "ggml", tmp_path_factory.mktemp("blas") / "libggml-blas.so"
    flags = ["-std=c++17", "-shared", "-fPIC", "-DGGML_BACKEND_DL", f"-I{ggml}/include", f"-I{ggml}/src"]
    subprocess.run(["c++", *flags, *ggml.glob("src/ggml-blas/*.cpp"), "-lopenblas", "-o", built], check=True)

    def run(*arguments, unguarded=""):
        environment = os.environ | {"BLAS": str(built), "UNGUARDED": unguarded}
        return draftline(*arguments, "--json", program=[sys.executable, "-c", WITH_BLAS], env=environment)

    return run


@pytest.fixture
def asked(main_gguf, draft_gguf, kernels):
    return (
        "run",
        "A prompt that is wide enough for BLAS.",
        "-m",
        main_gguf,
        "-md",
        draft_gguf,
        "--seed",
        1,
        "-n",
        50,
    )


def test_left_in_a_context_it_would_take_products_from_our_kernels(blas, asked):
    asked = (*asked, "--logprobs", 0)
    guarded, unguarded = (json.loads(blas(*asked, unguarded=word).stdout) for word in ("", "yes"))
    assert guarded["logprobs"] == json_of(*asked)["logprobs"] != unguarded["logprobs"]


def test_our_kernels_run_beside_it(blas, asked):
    done = blas(*asked, "--draft-max", 40)
    reply = json.loads(done.stdout)
    assert (reply["kernels"], reply["repeatable"], done.stderr.count("Note")) == (True, True, 0)
    assert reply["tokens"] == json_of(*asked)["tokens"]


def test_a_model_on_llama_cpps_kernels_still_gets_it(blas, asked, tmp_path):
    uncovered = tiny.write_gguf(tmp_path / "d.gguf", kind="NVFP4")
    done = blas(*asked, "-md", uncovered, "-v")  # The draft is loaded after the main model.
    assert done.returncode == 0
    assert [line[-1] for line in done.stderr.splitlines() if "backend_ptrs.size()" in line][-2:] == ["1", "2"]
