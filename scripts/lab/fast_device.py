"""`scripts/bench fast-device`: the whole engine on a GPU whose passes take a fixed time: stand_in_gpu.c."""

import ctypes
import json
import os
import statistics
import subprocess
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Annotated, NamedTuple

import llama_cpp
import numpy as np
import typer
from gguf import GGMLQuantizationType
from numpy.typing import NDArray

from building.project import ROOT
from draftline import Engine
from draftline.backend import library
from draftline.backend.kernels.build import linking_flags
from draftline.commands.terminal.table import print_table
from draftline.models import synthetic
from draftline.placement import gpus
from lab import llama_source
from lab.overhead import agreeing_logits

_MAIN = synthetic.Shape(layers=32, width=64, hidden=64, heads=1, kv_heads=1, vocabulary=0)
_DRAFT = replace(_MAIN, layers=16, width=32)
_SAMPLING = {"greedy": 0.0, "sampled": 0.8}
_CHAINS = range(2, 9)


class _Model(ctypes.Structure):
    _fields_ = (
        ("width", ctypes.c_int64),
        ("seconds", ctypes.c_double),
        ("table", ctypes.c_void_p),
        *((name, ctypes.c_int64) for name in ("table_rows", "passes", "rows_copied")),
        ("tensors", ctypes.c_void_p * 4),
    )


class _Run(NamedTuple):
    """Each figure is for the writing of one answer."""

    tokens_per_second: float
    without_overhead: float
    """The tokens a second if nothing but the passes took any time."""
    tokens_per_round: float
    rows_per_round: float
    main_rows_copied: float
    graphs_reused: float


def fast_device(
    main_ms: Annotated[float, typer.Option(min=0.1, help="A pass of the main model, of any width.")] = 10,
    draft_ms: Annotated[float, typer.Option(min=0.01, help="A pass of the draft model.")] = 1.5,
    vocabulary: Annotated[int, typer.Option(min=1000, max=300_000, help="Logits in a row.")] = 128_256,
    tokens: Annotated[int, typer.Option(min=8, max=2000, help="In each answer.")] = 400,
    answers: Annotated[int, typer.Option(min=1, max=8, help="Each has its own prompt.")] = 5,
    source: Annotated[Path, typer.Option(help="Where to keep llama.cpp's headers.")] = ROOT / "build",
    as_json: Annotated[bool, typer.Option("--json")] = False,
) -> None:
    """Compare `auto`, with all its overhead, to the best chain of drafts with none."""
    os.environ.update(backend.hidden_by for backend in gpus.BACKENDS)
    tables, results = agreeing_logits(vocabulary), {}
    with tempfile.TemporaryDirectory() as folder:
        models = _plug_in(Path(folder), llama_source.unpacked(source) / "ggml")
        files = Path(folder, "main.gguf"), Path(folder, "draft.gguf")
        for at, (shape, milliseconds) in enumerate([(_MAIN, main_ms), (_DRAFT, draft_ms)]):
            synthetic.write(
                files[at],
                replace(shape, vocabulary=vocabulary),
                lambda _: GGMLQuantizationType.F32,
                _row_numbers,
            )
            models[at] = _Model(shape.width, milliseconds / 1e3, tables[at].ctypes.data, len(tables[at]))
        with Engine(model=files[0], draft=files[1], prompt_cache=False, max_tokens=tokens, seed=1) as engine:
            for name, temperature in _SAMPLING.items():
                results[name] = _compare(engine, models, answers, temperature)
    if as_json:
        print(json.dumps(results))
    else:
        rows = [[figure, *(f"{own[figure]:.3g}" for own in results.values())] for figure in results["greedy"]]
        print_table(["", *results], rows)


def _compare(
    engine: Engine, models: "ctypes.Array[_Model]", answers: int, temperature: float
) -> dict[str, float]:
    def mean(**options: object) -> _Run:
        # The logits go by position, so a prompt must be short enough for the draft to read it whole.
        prompts = ("?" * (1 + number) for number in range(answers))
        runs = [_run(engine, models, prompt, temperature=temperature, **options) for prompt in prompts]
        return _Run(*map(statistics.fmean, zip(*runs, strict=True)))

    auto, seconds = mean(), [model.seconds for model in models]
    for model in models:  # A fixed chain does not depend on the times, so it need not wait.
        model.seconds = 0
    chains = {length: mean(strategy="fixed", draft_max=length) for length in _CHAINS}
    for model, own in zip(models, seconds, strict=True):
        model.seconds = own
    allowed = max(run.tokens_per_round / (seconds[0] + n * seconds[1]) for n, run in chains.items())
    return auto._asdict() | {
        "best_chain_without_overhead": allowed,
        "share_of_best_chain": auto.tokens_per_second / allowed,
        "share_without_overhead": auto.tokens_per_second / auto.without_overhead,
    }


def _run(engine: Engine, models: "ctypes.Array[_Model]", prompt: str, **options: object) -> _Run:
    def reused() -> int:
        return sum(llama_cpp.llama_perf_context(one.handle).n_reused for one in engine._pair._contexts)

    engine.reset()
    before = reused()
    for model in models:
        model.passes = model.rows_copied = 0
    handle = engine.submit(prompt, **options)
    reply, passes = handle.result(), handle.output.tally.passes[1:]
    written, main, draft = reply.generated_tokens - 1, *models
    return _Run(
        written / reply.decode_seconds,
        written / (len(passes) * main.seconds + draft.passes * draft.seconds or 1),
        written / len(passes),
        statistics.fmean(one.width for one in passes),
        main.rows_copied / len(passes),
        (reused() - before) / (main.passes + draft.passes),
    )


def _plug_in(folder: Path, ggml: Path) -> "ctypes.Array[_Model]":
    built, source = folder / "stand-in.so", Path(__file__).with_name("stand_in_gpu.c")
    flags = ["-O2", "-shared", "-fPIC", f"-I{ggml}/include", f"-I{ggml}/src", *linking_flags()]
    subprocess.run(["cc", *flags, source, "-o", built], check=True)
    library.start()
    library.call("backend_load", os.fsencode(built))
    return (_Model * 2).in_dll(ctypes.CDLL(str(built)), "stand_in_models")


def _row_numbers(_: GGMLQuantizationType, rows: int, columns: int) -> NDArray[np.uint8]:
    return np.repeat(np.arange(rows, dtype=np.float32)[:, None], columns, axis=1).view(np.uint8)
