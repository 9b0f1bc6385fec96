"""`scripts/bench cost`: a pass's cost by width and context, on the kernels and on llama.cpp's own."""

import json
import statistics
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict, dataclass, field, replace
from typing import Annotated

import numpy as np
import typer

from draftline.backend.kernels import loader as kernel_loader
from draftline.backend.solo import Solo
from draftline.backend.threads import default_threads
from draftline.commands.options import whole_numbers, with_options
from draftline.commands.terminal.reporter import TerminalReporter
from draftline.commands.terminal.table import print_table
from draftline.decoding.model import MAX_WIDTH
from draftline.models.formats import SIZES
from draftline.placement.format_costs import time_pass
from draftline.placement.kernel_choice import pass_bytes
from draftline.placement.loading import Loader
from draftline.placement.pair import fetch_pair
from draftline.reporting import Advance
from draftline.settings.resolve import resolve
from draftline.settings.schema import MAX_CONTEXT
from lab.limits import Limits, Meter

_PROMPT_PIECE = 256


@dataclass
class CostModel:
    """The costs at one context length. `milliseconds` has the median time of a pass for each width."""

    context: int
    prompt_tokens_per_second: dict[str, float]
    milliseconds: dict[str, dict[int, float]] = field(default_factory=dict)
    read_bytes_per_second: float = 0.0
    multiply_adds_per_second: float = 0.0
    share_of_limit: dict[str, dict[int, float]] = field(default_factory=dict)


@with_options(["model", "threads", "instruction_set", "offline", "json", "verbose"])
def cost(
    profile: str | None,
    flags: dict[str, object],
    widths: Annotated[str, typer.Option(metavar="N,N", help="Tokens in a pass.")] = "1,2,4,8,16",
    contexts: Annotated[str, typer.Option(metavar="N,N", help="Tokens read before it.")] = "100,2000",
    repeats: Annotated[int, typer.Option(min=1, help="Turns that each figure is the median of.")] = 9,
) -> None:
    """Time passes of the main model, interleaved, beside the fastest that this machine could do them."""
    all_widths = sorted({1, *whole_numbers(widths, "--widths", MAX_WIDTH)})
    all_contexts = whole_numbers(contexts, "--contexts", MAX_CONTEXT)
    reporter = TerminalReporter()
    settings = resolve(profile, flags)
    threads, context = settings.threads or default_threads(), all_contexts[-1] + all_widths[-1]
    settings = replace(settings, draft=None, gpu_layers=0, rpc=(), ctx_size=context, threads=threads)
    pair = fetch_pair(settings, reporter, with_draft=False)
    header = pair.main
    with ExitStack() as loaded:
        sides = {
            "kernels": replace(settings, kernels="on"),
            "stock": replace(settings, kernels="off", instruction_set="auto"),
        }
        models = {
            side: loaded.enter_context(closing(Solo(Loader(own, reporter).main(pair))))
            for side, own in sides.items()
        }
        kernels = kernel_loader.load(reporter, settings.instruction_set)
        meter = Meter(kernels, header.path, threads)
        with reporter.progress("Measuring") as advance:
            results = _measure(models, meter, all_contexts, all_widths, repeats, advance)

    read = pass_bytes(header)
    weights = sum(count * SIZES[name].weights // SIZES[name].bytes for name, count in read.items())
    size = {"weight_bytes": read.total(), "weights": weights}
    for result in results:
        limits = Limits(result.read_bytes_per_second, result.multiply_adds_per_second)
        result.share_of_limit = {
            side: {width: 1e3 * limits.seconds(width, **size) / ms for width, ms in times.items()}
            for side, times in result.milliseconds.items()
        }
    if settings.json:
        contexts_found = [asdict(result) for result in results]
        print(json.dumps({**size, "instruction_set": kernels.instruction_set, "contexts": contexts_found}))
    else:
        _show(results, size["weight_bytes"], kernels.instruction_set)


def _measure(
    models: dict[str, Solo],
    meter: Meter,
    contexts: Sequence[int],
    widths: Sequence[int],
    repeats: int,
    advance: Advance,
) -> list[CostModel]:
    for model in models.values():
        time_pass(model, 0, 1)  # Pages the weights in.
    results, read, reading = [], 0, dict.fromkeys(models, 0.0)
    for context in contexts:
        for start in range(read, context, _PROMPT_PIECE):
            for side, model in models.items():
                reading[side] += _time_reading(model, start, min(start + _PROMPT_PIECE, context))
            advance(start, contexts[-1])
        read = context
        result = CostModel(context, {side: context / seconds for side, seconds in reading.items()})
        passes = []
        for _ in range(repeats):
            passes.append({(side, w): time_pass(models[side], context, w) for w in widths for side in models})
            meter.sample()
        for side in models:
            result.milliseconds[side] = {
                w: 1e3 * statistics.median(turn[side, w] for turn in passes) for w in widths
            }
        result.read_bytes_per_second, result.multiply_adds_per_second = meter.take()
        results.append(result)
    return results


def _time_reading(model: Solo, start: int, end: int) -> float:
    tokens = np.random.default_rng(start).integers(0, model.vocab_size, end - start).tolist()
    model.truncate(start)
    began = time.perf_counter()
    model.extend(tokens, start, 1)
    return time.perf_counter() - began


def _show(results: Sequence[CostModel], weight_bytes: int, instruction_set: str) -> None:
    rows = [
        [
            f"{side}, context {result.context}",
            *(f"{ms:.1f} ({result.share_of_limit[side][width]:.0%})" for width, ms in times.items()),
            f"{result.prompt_tokens_per_second[side]:.1f}",
        ]
        for result in results
        for side, times in result.milliseconds.items()
    ]
    print_table(["ms (of limit) for", *map(str, results[0].milliseconds["stock"]), "prompt/s"], rows)
    reads = " and ".join(f"{result.read_bytes_per_second / 1e9:.1f}" for result in results)
    peaks = " and ".join(f"{result.multiply_adds_per_second / 1e9:.0f}" for result in results)
    print(
        f"One token reads {weight_bytes / 1e9:.2f} GB of weights. "
        f"The limits: memory is read at {reads} GB/s, "
        f"and {instruction_set} multiplies and adds {peaks} billion bytes a second."
    )
