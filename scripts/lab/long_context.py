"""`scripts/bench long-context`: the speed of reading a long prompt, and of writing after it."""

import json
import statistics
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Annotated

import typer

from draftline.bench import peer as peers
from draftline.bench.systems import Sample, peak_memory_of
from draftline.commands.options import for_engine, whole_numbers, with_options
from draftline.commands.terminal.reporter import TerminalReporter
from draftline.engine.engine import Engine, pull
from draftline.engine.request import Completion
from draftline.errors import InputError
from draftline.reporting import Reporter
from draftline.settings.resolve import resolve
from draftline.settings.schema import MAX_CONTEXT
from lab.documents import QUESTIONS, asking, document_of
from lab.fresh import PAIR_OPTIONS

Answer = Callable[[list[int], int], Sample]
"""Takes a prompt's ids and the answer's length. Cached tokens are left out of `prompt_tokens`."""

_STEP, _ANSWER = 1024, 48


@with_options(
    [*(name for name in PAIR_OPTIONS if name != "json"), "ctx_size", "think", "cache_type_k", "cache_type_v"]
)
def long_context(
    profile: str | None,
    flags: dict[str, object],
    peer: Annotated[list[str] | None, typer.Option(metavar="NAME=COMMAND", help="As for bench.")] = None,
    lengths: Annotated[str, typer.Option(metavar="N,N", help="The prompts' tokens.")] = "512,4096,8000",
    repeats: Annotated[
        int, typer.Option(min=1, max=len(QUESTIONS), help="Turns at the shortest prompt, and at writing.")
    ] = 3,
) -> None:
    """Print each system's tokens a second, as JSON: reading each length, and writing after the longest.

    Each system reads the longest prompt once, in steps that stay in its cache, and they take turns at each
    step. A length's time is that of the steps up to it. `read` counts all that a system read, which shows
    whether its cache worked. A draft model may put off its reading until it writes: see `each_answer`.
    Our peak memory is that of this process, which has also imported the other benchmarks.
    """
    reporter, options = TerminalReporter(), for_engine(flags) | {"seed": 1, "prompt_cache": False}
    settings, ends = resolve(profile, flags), sorted(whole_numbers(lengths, "--lengths", MAX_CONTEXT))
    length = settings.max_tokens or _ANSWER
    commands = peers.filled_in(peers.parse_commands(peer or ()), *pull(profile, reporter=reporter, **options))
    with ExitStack() as running:
        engine = running.enter_context(Engine(profile, reporter=reporter, **options))
        document = document_of(ends[-1], engine.count_tokens)
        prompts = [engine.tokenize(asking(document, question)) for question in QUESTIONS[:repeats]]
        if max(map(len, prompts)) + length > engine.context_size:
            raise InputError("The answers do not fit after the longest prompt: raise -c.")
        settings = engine.with_model_defaults(replace(settings, seed=1))
        others = [
            running.enter_context(peers.running(name, command, settings, engine.tokenize))
            for name, command in commands.items()
        ]
        systems: dict[str, Answer] = {"auto": partial(_ours, engine, {})}
        systems |= {one.name: partial(_theirs, one) for one in others}
        rows = _reading(systems, prompts[0], ends, repeats, reporter)
        systems["off"] = partial(_ours, engine, {"strategy": "off"})  # It shares the cache of `auto`.
        answers = [*_in_turns(systems, prompts, length, reporter, "Writing")]
        peaks = {"auto": peak_memory_of("self")} | {one.name: one.peak_memory() for one in others}
    for name in systems:
        own, row = [turn[name] for turn in answers], rows.get(name, {})
        rates = [
            round((one.generated_tokens - 1) / one.decode_seconds, 2) for one in own if one.decode_seconds
        ]
        if name in peaks:
            row["read"] += sum(one.prompt_tokens for one in own)
            row["peak_gb"] = round((peaks[name] or 0) / 1e9, 2)
        writing = {"writing": statistics.median(rates or [0]), "each_answer": rates}
        print(json.dumps({"system": name, **row, **writing, "tokens": [one.generated_tokens for one in own]}))


def _reading(
    systems: Mapping[str, Answer], prompt: list[int], ends: Sequence[int], repeats: int, reporter: Reporter
) -> dict[str, dict[str, float]]:
    steps = sorted({*ends, *range(_STEP, ends[-1], _STEP)} - {*range(ends[0])})
    # Each starts one token later than the next, so none is in the cache. The first of them only warms up.
    shifted = [prompt[shift : shift + ends[0]] for shift in range(repeats, 0, -1)]
    _, *turns = _in_turns(systems, [*shifted, *(prompt[:end] for end in steps)], 1, reporter, "Reading")
    rows = {}
    for name in systems:
        seconds = [turn[name].prompt_seconds for turn in turns]
        seconds[:repeats] = [statistics.median(seconds[:repeats])]
        rows[name] = {f"reading_{end}": round(end / sum(seconds[: steps.index(end) + 1]), 1) for end in ends}
        rows[name]["read"] = sum(turn[name].prompt_tokens for turn in turns[repeats - 1 :])
    return rows


def _in_turns(
    systems: Mapping[str, Answer], prompts: Sequence[list[int]], length: int, reporter: Reporter, label: str
) -> Iterator[dict[str, Sample]]:
    names = [*systems]
    with reporter.progress(label) as advance:
        for turn, prompt in enumerate(prompts):
            advance(turn, len(prompts))
            first = turn % len(names)
            yield {name: systems[name](prompt, length) for name in names[first:] + names[:first]}


def _ours(engine: Engine, options: Mapping[str, object], prompt: list[int], length: int) -> Sample:
    reply = engine.submit(Completion(tuple(prompt)), owner=None, max_tokens=length, **options).result()
    read = reply.prompt_tokens - reply.cached_tokens
    return Sample(reply.text, reply.generated_tokens, read, reply.prompt_seconds, reply.decode_seconds)


def _theirs(peer: peers.Peer, prompt: list[int], length: int) -> Sample:
    return replace(peer, tokenize=lambda _: prompt).run("", length, cache_prompt=True)
