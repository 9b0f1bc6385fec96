"""`scripts/bench speed`: draftline against its own plain decoding and against llama-server."""

import json
import shlex
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

import typer

from draftline.bench import peer
from draftline.bench.compare import Ratio, Row, compare
from draftline.bench.prompts import read_prompts
from draftline.bench.systems import Ours, System
from draftline.commands.options import for_engine, with_options
from draftline.engine import Engine, pull
from draftline.errors import InputError
from draftline.settings.resolve import resolve
from draftline.settings.schema import OPTIONS
from draftline.terminal.reporter import TerminalReporter
from draftline.terminal.table import print_table

_DEFAULT_TOKENS, _DEFAULT_SEED = 96, 1


@with_options([name for name in OPTIONS if name not in ("prompt", "file", "stats")])
def speed(
    profile: str | None,
    flags: dict[str, object],
    prompts: Annotated[Path, typer.Argument(help='JSON Lines with a "prompt" field, or one prompt a line.')],
    peers: Annotated[
        list[str] | None,
        typer.Option(
            "--peer",
            metavar="NAME=COMMAND",
            help="A llama-server command line, without host or port. {model} and {draft} stand for the "
            "pair's files. Repeatable.",
        ),
    ] = None,
) -> None:
    """Compare speeds, interleaved prompt by prompt. Answers are 96 tokens long unless -n is set."""
    reporter = TerminalReporter()
    texts = read_prompts(prompts)
    commands = [_parse_peer(text) for text in peers or ()]
    settings = resolve(profile, flags)
    seed = _DEFAULT_SEED if settings.seed is None else settings.seed
    settings = replace(settings, seed=seed, max_tokens=settings.max_tokens or _DEFAULT_TOKENS)
    model, draft = pull(profile, reporter=reporter, **for_engine(flags))

    with ExitStack() as running:
        options = for_engine(flags) | {"max_tokens": settings.max_tokens}
        engine = running.enter_context(Engine(profile, reporter=reporter, **options))
        for text in texts:
            engine.tokenize(text)  # One that is too long is refused now, not minutes in.
        strategies = [settings.strategy] if draft and settings.strategy != "off" else []
        systems: list[System] = [Ours(engine, strategy, seed) for strategy in [*strategies, "off"]]
        for name, words in commands:
            command = [word.replace("{model}", str(model)).replace("{draft}", str(draft)) for word in words]
            with reporter.progress(f"Starting {name}"):
                systems.append(running.enter_context(peer.running(name, command, settings, engine.tokenize)))
        with reporter.progress("Measuring") as advance:
            rows = compare(systems, texts, advance)

    if settings.json:
        print(json.dumps([asdict(row) for row in rows]))
    else:
        _show(rows, peer_rows=rows[len(rows) - len(commands) :])


def _parse_peer(text: str) -> tuple[str, list[str]]:
    name, _, command = text.partition("=")
    try:
        words = shlex.split(command)
    except ValueError:
        words = []
    if not name.strip() or not words:
        raise InputError(
            f"--peer {text!r} is not NAME=COMMAND: write it as 'plain=llama-server -m {{model}}'."
        )
    return name.strip(), words


def _show(rows: Sequence[Row], peer_rows: Sequence[Row]) -> None:
    cells = [
        [
            row.name,
            _number(row.tokens_per_second),
            "" if row is rows[0] else _times(row.speed_up),
            _number(row.prompt_tokens_per_second),
            "" if row is rows[0] else _times(row.prompt_speed_up),
            "" if row is rows[0] else f"{row.same_tokens} of {row.prompts}",
            _number(row.peak_memory and row.peak_memory / 1e9, 2),
        ]
        for row in rows
    ]
    print_table(["system", "tokens/s", "ratio", "prompt/s", "ratio", "same", "peak GB"], cells)
    print(f"A ratio is {rows[0].name} over that row: in all (worst prompt to best).")
    if peer_rows:
        best = max(peer_rows, key=lambda row: row.tokens_per_second or 0)
        print(f"Against the fastest peer, {best.name}: {_times(best.speed_up)}.")


def _number(value: float | None, digits: int = 1) -> str:
    return "n/a" if value is None else f"{value:.{digits}f}"


def _times(ratio: Ratio | None) -> str:
    return f"{ratio.overall:.2f} ({ratio.lowest:.2f} to {ratio.highest:.2f})" if ratio else "n/a"
