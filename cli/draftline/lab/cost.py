"""`scripts/bench cost`: a pass's cost by width and context, on the kernels and on llama.cpp's own."""

import json
import statistics
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field, replace
from typing import Annotated, Literal

import numpy as np
import typer

from draftline.backend.kernels import loader as kernel_loader
from draftline.backend.model import LlamaModel
from draftline.backend.threads import default_threads
from draftline.commands.options import whole_numbers, with_options
from draftline.models.format_costs import time_pass
from draftline.models.kernel_choice import pass_bytes
from draftline.models.loader import Loader
from draftline.models.pair import fetch_pair
from draftline.reporting import Advance
from draftline.settings.resolve import resolve
from draftline.settings.schema import MAX_CONTEXT
from draftline.speculation.model import MAX_WIDTH
from draftline.terminal.reporter import TerminalReporter
from draftline.terminal.table import print_table

_SIDES: dict[str, Literal["on", "off"]] = {"kernels": "on", "stock": "off"}
_PROMPT_PIECE = 256
_STREAM_COUNTS = (1, 4, 8)
_MAX_READ = 2**30


@dataclass
class Costs:
    """At one context. Times are medians, in milliseconds for each width."""

    context: int
    prompt_tokens_per_second: dict[str, float]
    milliseconds: dict[str, dict[int, float]] = field(default_factory=dict)
    read_bytes_per_second: float = 0.0


@with_options(["model", "threads", "offline", "json", "verbose"])
def cost(
    profile: str | None,
    flags: dict[str, object],
    widths: Annotated[str, typer.Option(metavar="N,N", help="Tokens in a pass.")] = "1,2,4,8,16",
    contexts: Annotated[str, typer.Option(metavar="N,N", help="Tokens read before it.")] = "100,2000",
    repeats: Annotated[int, typer.Option(min=1, help="Turns that each figure is the median of.")] = 9,
) -> None:
    """Time passes of the main model, interleaved, beside the speed at which this machine reads memory."""
    all_widths = sorted({1, *whole_numbers(widths, "--widths", MAX_WIDTH)})
    all_contexts = whole_numbers(contexts, "--contexts", MAX_CONTEXT)
    reporter = TerminalReporter()
    settings = replace(
        resolve(profile, flags), draft=None, gpu_layers=0, ctx_size=all_contexts[-1] + all_widths[-1]
    )
    pair = fetch_pair(settings, reporter, with_draft=False)
    header = pair.main
    with ExitStack() as loaded:
        models = {
            side: loaded.enter_context(closing(Loader(replace(settings, kernels=mode), reporter).main(pair)))
            for side, mode in _SIDES.items()
        }
        reader = _Reader(kernel_loader.load(reporter), np.memmap(header.path, mode="r"), settings.threads)
        with reporter.progress("Measuring") as advance:
            results = _measure(models, reader, all_contexts, all_widths, repeats, advance)

    weight_bytes = pass_bytes(header).total()
    if settings.json:
        print(json.dumps({"weight_bytes": weight_bytes, "contexts": [asdict(result) for result in results]}))
    else:
        _show(results, weight_bytes)


class _Reader:
    """Reads the model's own pages, on as many threads as the model gets."""

    def __init__(self, kernels: kernel_loader.Kernels, data: np.memmap, threads: int | None) -> None:
        self._kernels = kernels
        self._parts = np.array_split(data[-_MAX_READ:], threads or default_threads())

    def bytes_per_second(self, streams: int) -> float:
        with ThreadPoolExecutor(len(self._parts)) as pool:
            start = time.perf_counter()
            read = sum(pool.map(lambda part: self._kernels.read(part, streams), self._parts))
            return read / (time.perf_counter() - start)


def _measure(
    models: dict[str, LlamaModel],
    reader: _Reader,
    contexts: Sequence[int],
    widths: Sequence[int],
    repeats: int,
    advance: Advance,
) -> list[Costs]:
    for model in models.values():
        time_pass(model, 0, 1)  # Pages the weights in.
    results, read, reading = [], 0, dict.fromkeys(models, 0.0)
    for context in contexts:
        for start in range(read, context, _PROMPT_PIECE):
            for side, model in models.items():
                reading[side] += _time_reading(model, start, min(start + _PROMPT_PIECE, context))
            advance(start, contexts[-1])
        read = context
        result = Costs(context, {side: context / seconds for side, seconds in reading.items()})
        passes, reads = [], []
        for _ in range(repeats):
            passes.append({(side, w): time_pass(models[side], context, w) for w in widths for side in models})
            reads.append([reader.bytes_per_second(streams) for streams in _STREAM_COUNTS])
        for side in models:
            result.milliseconds[side] = {
                w: 1e3 * statistics.median(turn[side, w] for turn in passes) for w in widths
            }
        result.read_bytes_per_second = float(np.median(reads, axis=0).max())
        results.append(result)
    return results


def _time_reading(model: LlamaModel, start: int, end: int) -> float:
    tokens = np.random.default_rng(start).integers(0, model.vocab_size, end - start).tolist()
    model.truncate(start)
    began = time.perf_counter()
    model.extend(tokens, start, 1)
    return time.perf_counter() - began


def _show(results: Sequence[Costs], weight_bytes: int) -> None:
    rows = []
    for result in results:
        for side, times in result.milliseconds.items():
            share = weight_bytes / (times[1] / 1e3) / result.read_bytes_per_second
            figures = [f"{result.prompt_tokens_per_second[side]:.1f}", f"{share:.0%}"]
            rows.append(
                [f"{side}, context {result.context}", *(f"{ms:.1f}" for ms in times.values()), *figures]
            )
    print_table(["ms a pass of", *map(str, results[0].milliseconds["stock"]), "prompt/s", "of limit"], rows)
    limits = " and ".join(f"{result.read_bytes_per_second / 1e9:.1f}" for result in results)
    print(
        f"One token reads {weight_bytes / 1e9:.2f} GB of weights. The limit: memory is read at {limits} GB/s."
    )
