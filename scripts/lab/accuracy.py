"""`scripts/bench accuracy`: how far a quant strays from its F16 model, on our kernels and llama.cpp's."""

import json
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Annotated

import numpy as np
import typer
from numpy.typing import NDArray

from draftline.backend import devices
from draftline.backend.solo import Solo
from draftline.bench.prompts import read_prompts
from draftline.commands.options import with_options
from draftline.commands.terminal.reporter import TerminalReporter
from draftline.decoding.model import Logits
from draftline.engine.engine import Engine
from draftline.placement.loading import Loader
from draftline.placement.pair import fetch_pair
from draftline.reporting import Reporter
from draftline.settings.resolve import resolve
from draftline.settings.schema import Settings

_ANSWER_TOKENS = 96


@with_options(["model", "threads", "offline", "verbose"])
def accuracy(
    profile: str | None,
    flags: dict[str, object],
    prompts: Annotated[Path, typer.Argument(help='JSON Lines with a "prompt" field, or one prompt a line.')],
    reference: Annotated[str, typer.Option(metavar="SPEC", help="The same model in F16.")],
    also: Annotated[
        list[str] | None, typer.Option(metavar="SPEC", help="Another quant of it. Repeatable.")
    ] = None,
) -> None:
    """Print the mean KL divergence from the F16 model, over the main model's own greedy answers."""
    reporter = TerminalReporter()
    texts = [case.prompt for case in read_prompts(prompts)]
    answered = []
    with (
        Engine(profile, reporter=reporter, prompt_cache=False, **flags) as engine,
        reporter.progress("Answering") as advance,
    ):
        for text in texts:
            reply = engine.generate(text, temperature=0, max_tokens=_ANSWER_TOKENS)
            answered.append((engine.tokenize(text) + reply.tokens[:-1], len(reply.tokens)))
            advance(len(answered), len(texts))
    for result in divergences(resolve(profile, flags), reference, also or (), answered, reporter):
        print(json.dumps(result), flush=True)


def divergences(
    settings: Settings,
    reference: str,
    also: Sequence[str],
    texts: Sequence[tuple[list[int], int]],
    reporter: Reporter,
) -> Iterator[dict[str, object]]:
    """Yields each quant's divergences. A text is its tokens, and how many positions at its end are scored."""
    exact = _log_probabilities(replace(settings, model=reference, kernels="off"), texts, reporter)

    def divergence(variant: Settings) -> float:
        differences = exact - _log_probabilities(variant, texts, reporter)
        return float((np.exp(exact) * differences).sum(axis=1, dtype=np.float64).mean())

    for name in (settings.model, *also):
        ours = divergence(replace(settings, model=name, kernels="on"))
        stock = divergence(replace(settings, model=name, kernels="off"))
        yield {"model": name, "positions": len(exact), "kernels": ours, "stock": stock}


def _log_probabilities(
    settings: Settings, texts: Sequence[tuple[list[int], int]], reporter: Reporter
) -> NDArray[np.float32]:
    pair = fetch_pair(settings, reporter, with_draft=False)
    rows = []
    with devices.without_accelerators():  # BLAS, as on a Mac, would stand in for llama.cpp's kernels.
        model = Solo(Loader(replace(settings, draft=None), reporter).main(pair))
    with closing(model), reporter.progress(f"Scoring with {pair.main.path.name}") as advance:
        for tokens, count in texts:
            model.truncate(0)
            rows.append(_log_softmax(model.extend(tokens, 0, count)))
            advance(len(rows), len(texts))
    return np.concatenate(rows)


def _log_softmax(logits: Logits) -> NDArray[np.float32]:
    shifted = logits.astype(np.float64) - logits.max(axis=1, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)), np.float32)
