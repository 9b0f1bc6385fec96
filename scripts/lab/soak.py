"""`scripts/bench soak`: many mixed requests on one engine, each checked against plain decoding on another."""

import json
import random
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import islice
from typing import Annotated, Any

import psutil
import typer

from draftline.bench.prompts import built_in
from draftline.commands.options import for_engine, with_options
from draftline.commands.terminal.reporter import TerminalReporter
from draftline.engine.engine import Engine
from draftline.engine.reply import Reply
from draftline.errors import RunError, TooLongError

_CONTEXT, _WARM_UP = 256, 20
_PARALLEL = (1, 3, 16)
_KINDS = ("whole", "next turn", "stop", "full context", "abandoned", "interrupted")
_DRAFTING: list[dict[str, Any]] = [{}, {}, {}, {"draft_max": 3}, {"draft_max": 16, "draft_p_min": 0.6}]


@with_options(["model", "draft", "threads", "offline", "verbose"])
def soak(
    profile: str | None,
    flags: dict[str, object],
    requests: Annotated[int, typer.Option(min=1, help="How many.")] = 200,
    batch_size: Annotated[
        int, typer.Option(min=0, help="And then how many together, at each --parallel.")
    ] = 24,
) -> None:
    """Look for wrong tokens and growing memory after interruptions, stops and full contexts."""
    rng, reporter = random.Random(0), TerminalReporter()
    words = " ".join(case.prompt for case in built_in()).split()
    options: dict[str, Any] = {
        **for_engine(flags),
        "ctx_size": _CONTEXT,
        "reporter": reporter,
        "prompt_cache": False,
    }
    kinds: Counter[str] = Counter()
    wrong, resident = 0, []
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGALRM, lambda *_: signal.raise_signal(signal.SIGINT))
    with (
        Engine(profile, **options) as engine,
        Engine(profile, strategy="off", **options) as plain,
        reporter.progress("Soaking") as advance,
    ):
        earlier: list[dict[str, str]] = []
        for done in range(requests):
            advance(done, requests)
            kind, start = rng.choice(_KINDS), rng.randrange(len(words))
            text = " ".join(
                (words * 3)[start : start + (_CONTEXT if kind == "full context" else rng.randint(2, 12))]
            )
            while kind == "full context" and not _fits(engine, text, _CONTEXT - 8):
                text = text[: len(text) * 19 // 20]
            messages = [*(earlier if kind == "next turn" else []), {"role": "user", "content": text}]
            messages = messages if _fits(engine, messages, _CONTEXT - 1) else messages[-1:]
            asked: dict[str, Any] = {
                "seed": done,
                "temperature": rng.choice([0, 0.8]),
                "max_tokens": rng.randint(1, 40),
            }
            asked |= {"stop": rng.choice([" the", ".", "e ", "\n"])} if kind == "stop" else {}
            expected = plain.generate(messages, **asked)
            asked |= rng.choice(_DRAFTING)
            if kind == "abandoned":
                wrong += not expected.text.startswith("".join(islice(engine.stream(messages, **asked), 3)))
            elif kind == "interrupted":
                seconds = rng.uniform(0.01, 0.5) * (expected.prompt_seconds + expected.decode_seconds)
                wrong += not expected.text.startswith(_interrupted(engine, messages, asked, seconds))
            else:
                reply = engine.generate(messages, **asked)
                wrong += (reply.tokens, reply.finish_reason) != (expected.tokens, expected.finish_reason)
                kinds[f"ended by {reply.finish_reason}"] += 1
                earlier = [messages[-1], {"role": "assistant", "content": reply.text}]
            kinds[kind] += 1
            resident.append(_resident_megabytes())
        for parallel in _PARALLEL if batch_size else ():
            with Engine(profile, parallel=parallel, **options) as shared:
                cases = [_short_request(rng, words) for _ in range(batch_size)]
                wrong += _wrong_in_a_batch(shared, plain, cases, rng, kinds)
    memory = {
        "after_warm_up": resident[min(_WARM_UP, requests) - 1],
        "halfway": resident[requests // 2],
        "last": resident[-1],
    }
    print(json.dumps({"wrong": wrong, "requests": kinds, "resident_megabytes": memory}, indent=2))
    if wrong:
        raise RunError(f"{wrong} answers differ from those of plain decoding: please report this.")


def _short_request(rng: random.Random, words: list[str]) -> tuple[str, dict[str, Any]]:
    """Returns a prompt and its options. Many of the prompts share a prefix."""
    start = rng.randrange(4) * 20
    asked = {"seed": rng.randrange(99), "temperature": rng.choice([0, 0.8]), "max_tokens": rng.randint(1, 40)}
    return " ".join(words[start : start + rng.randint(2, 30)]), asked


def _wrong_in_a_batch(
    engine: Engine,
    plain: Engine,
    cases: list[tuple[str, dict[str, Any]]],
    rng: random.Random,
    kinds: Counter[str],
) -> int:
    """Returns how many answers are wrong when the requests overlap.

    Each request has a thread, and arrives at a random time. One in four is cancelled after a few pieces.
    """

    def is_wrong(case: tuple[str, dict[str, Any]], alone: Reply, delay: float, pieces: int | None) -> bool:
        time.sleep(delay)
        stream = engine.stream(case[0], **case[1])
        text = "".join(islice(stream, pieces))
        stream.close()
        return not alone.text.startswith(text) if pieces else stream.reply.tokens != alone.tokens

    alone = [plain.generate(text, **asked) for text, asked in cases]
    seconds = sum(reply.decode_seconds for reply in alone) / 4
    cases = [(text, asked | rng.choice(_DRAFTING)) for text, asked in cases]
    delays = [rng.uniform(0, seconds) for _ in cases]
    pieces = [rng.randint(1, 5) if rng.random() < 0.25 else None for _ in cases]
    kinds.update("cancelled in a batch" if count else "in a batch" for count in pieces)
    with ThreadPoolExecutor(len(cases)) as threads:
        return sum(threads.map(is_wrong, cases, alone, delays, pieces))


def _fits(engine: Engine, prompt: Any, limit: int) -> bool:
    try:
        return len(engine.tokenize(prompt)) <= limit
    except TooLongError:
        return False


def _interrupted(engine: Engine, messages: Any, options: dict[str, Any], seconds: float) -> str:
    """Returns the text that was streamed before a Ctrl-C, which comes after `seconds`."""
    stream, pieces = engine.stream(messages, **options), []
    with suppress(KeyboardInterrupt):
        signal.setitimer(signal.ITIMER_REAL, seconds)
        for piece in stream:
            pieces.append(piece)
        signal.setitimer(signal.ITIMER_REAL, 0)
    return "".join(pieces)


def _resident_megabytes() -> int:
    return round(psutil.Process().memory_info().rss / 1e6)
