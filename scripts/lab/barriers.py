"""`scripts/bench barriers`: a pass's barriers, and each thread's share of its work."""

import json
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import Annotated

import typer

from draftline.backend.context import Context
from draftline.commands.options import with_options
from draftline.commands.terminal.reporter import TerminalReporter
from draftline.commands.terminal.table import print_table
from draftline.decoding.model import Read
from draftline.placement.loading import Loader
from draftline.placement.pair import fetch_pair
from draftline.settings.resolve import resolve

_PASSES = {"1 token": (1, 1), "5 tokens": (1, 5), "32 requests": (32, 1), "128 of a prompt": (1, 128)}
"""The requests in a pass, and the tokens of each."""


@with_options(["model", "threads", "instruction_set", "offline", "json"])
def barriers(
    profile: str | None,
    flags: dict[str, object],
    context: Annotated[int, typer.Option(min=1, help="Tokens before the pass, which requests share.")] = 512,
    repeats: Annotated[int, typer.Option(min=1, help="Passes that each row is the evenest of.")] = 5,
) -> None:
    """Count barriers, and time each thread's work between them. Default: 16 threads, on any machine.

    No thread helps another meanwhile, so on real cores the shares are more even. "Busy" is the threads' mean
    time over that of the slowest one at each barrier.
    """
    reporter, settings = TerminalReporter(), resolve(profile, flags)
    threads = settings.threads or 16
    settings = replace(settings, gpu_layers=0, rpc=(), kernels="on", ctx_size=context + 128, threads=threads)
    pair = fetch_pair(settings, reporter, with_draft=False)
    model = Loader(settings, reporter).main(pair)
    with closing(model.weights):
        slots = [model.open_slot() for _ in range(max(requests for requests, _ in _PASSES.values()))]
        model.extend([_read(slots[0], 0, context)])
        for slot in slots[1:]:
            model.share(slots[0], slot, context)
        results = {
            name: max(
                (_watch(model, slots[:requests], context, tokens) for _ in range(repeats)),
                key=lambda result: result["busy"],
            )
            for name, (requests, tokens) in _PASSES.items()
        }
    if settings.json:
        print(json.dumps(results))
        return
    layers = pair.main.number("block_count")
    rows = [
        [name, f"{one['barriers']:.0f}", f"{one['barriers'] / layers:.1f}"]
        + [f"{one[key]:.1%}" for key in ("least_share", "most_share", "busy")]
        for name, one in results.items()
    ]
    print_table([f"on {threads} threads", "barriers", "a layer", "least share", "most share", "busy"], rows)


def _read(slot: int, start: int, count: int) -> Read:
    return Read(slot, [at % 256 for at in range(count)], start, 1, range(start - 1, start + count - 1))


def _watch(model: Context, slots: list[int], start: int, tokens: int) -> dict[str, float]:
    assert model.workspace
    reads = [_read(slot, start, tokens) for slot in slots]
    tally = model.workspace.watch(partial(model.extend, reads), model.threads)
    for slot in slots:
        model.truncate(slot, start)
    total = sum(tally.seconds)
    shares = {"least_share": min(tally.seconds) / total, "most_share": max(tally.seconds) / total}
    return {"barriers": tally.barriers, **shares, "busy": total / model.threads / tally.longest}
