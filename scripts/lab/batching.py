"""`scripts/bench batching`: many short prompts through `draftline batch`, and through peers with slots."""

import json
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from draftline.backend.solo import Solo
from draftline.bench import peer as peers
from draftline.bench.prompts import read_prompts
from draftline.bench.run import USUAL_TOKENS
from draftline.commands.options import for_engine, with_options
from draftline.commands.terminal.reporter import TerminalReporter
from draftline.commands.terminal.table import print_table
from draftline.engine.engine import Engine, pull
from draftline.placement.loading import Loader
from draftline.placement.pair import fetch_pair
from draftline.settings.resolve import resolve
from lab.fresh import PAIR_OPTIONS, command_line

_PROMPTS = Path(__file__).with_name("short_prompts.txt")
_CHUNKS, _WARM_UP = 3, "Count to ten."


class _Work(NamedTuple):
    read: int
    written: int
    tokens: Sequence[Sequence[int]] = ()


@with_options(PAIR_OPTIONS)
def batching(
    profile: str | None,
    flags: dict[str, object],
    prompts: Annotated[
        Path, typer.Argument(metavar="FILE", help="Default: our own.", show_default=False)
    ] = _PROMPTS,
    peer: Annotated[list[str] | None, typer.Option(metavar="NAME=COMMAND", help="As for bench.")] = None,
) -> None:
    """Time whole batches.

    Ours include the command's start; peers are running already, and get all at once.
    """
    reporter = TerminalReporter()
    options: dict[str, object] = {"max_tokens": USUAL_TOKENS, **for_engine(flags), "seed": 1}
    settings, texts = resolve(profile, options), [case.prompt for case in read_prompts(prompts)]
    command = command_line(["batch", str(prompts), "--no-prompt-cache", "--no-stats"], profile, options)
    commands = peers.filled_in(
        peers.parse_commands(peer or ()), *pull(profile, reporter=reporter, **for_engine(flags))
    )
    with Engine.from_settings(replace(settings, strategy="off"), reporter) as engine:
        ids = {text: engine.tokenize(text) for text in (*texts, _WARM_UP)}

    results: dict[str, dict[str, float]] = {}
    answers: list[Sequence[Sequence[int]]] = []
    reading = Solo(Loader(settings, reporter).main(fetch_pair(settings, reporter, with_draft=False)))

    def measure(name: str, run: Callable[[], _Work]) -> None:
        before, began = _reading_rate(reading), time.perf_counter()
        work = run()
        seconds = time.perf_counter() - began
        rate = (before + _reading_rate(reading)) / 2
        results[name] = {
            "seconds": seconds,
            "written_per_second": work.written / seconds,
            "share_of_reading_rate": (work.read + work.written) / seconds / rate,
        }
        if work.tokens:
            answers.append(work.tokens)

    with closing(reading), reporter.progress("Measuring"):
        _reading_rate(reading)  # The first pass packs the weights.
        # The default goes both first and last, so that a drifting machine shows.
        measure("batch", partial(_ours, command))
        measure("--parallel 1", partial(_ours, [*command, "--parallel=1"]))
        for name, words in commands.items():
            with peers.running(name, words, settings, ids.__getitem__) as server:
                server.run(_WARM_UP, 6)
                measure(name, partial(_theirs, server, texts, settings.max_tokens or USUAL_TOKENS))
        measure("batch, again", partial(_ours, command))
    same = sum(all(one == rows[0] for one in rows) for rows in zip(*answers, strict=True))
    if flags.get("json"):
        print(json.dumps({"systems": results, "same_tokens": same, "rows": len(texts)}))
        return
    cells = [[name, *(f"{value:.2f}" for value in own.values())] for name, own in results.items()]
    print_table(["", "seconds", "tokens written/s", "all tokens/s over our rate of reading"], cells)
    print(f"{same} of {len(texts)} rows had the same tokens in each of our runs.")


def _ours(command: Sequence[str]) -> _Work:
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(
            [*command, "-o", output := Path(folder) / "results.jsonl"], check=True, capture_output=True
        )
        rows = [json.loads(line) for line in output.read_text().splitlines()]
    read = sum(row["prompt_tokens"] - row["cached_tokens"] for row in rows)
    return _Work(read, sum(row["generated_tokens"] for row in rows), [row["tokens"] for row in rows])


def _theirs(server: peers.Peer, texts: Sequence[str], max_tokens: int) -> _Work:
    with ThreadPoolExecutor(len(texts)) as clients:
        samples = list(clients.map(lambda text: server.run(text, max_tokens, cache_prompt=True), texts))
    return _Work(sum(one.prompt_tokens for one in samples), sum(one.generated_tokens for one in samples))


def _reading_rate(model: Solo) -> float:
    """Returns the tokens a second at which the main model alone reads short prompts."""
    size, began = model.context.chunk_size, time.perf_counter()
    for _ in range(_CHUNKS):
        model.truncate(0)
        model.extend(range(3, 3 + size), 0, 1)
    return _CHUNKS * size / (time.perf_counter() - began)
