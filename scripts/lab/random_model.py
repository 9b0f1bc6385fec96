"""`scripts/bench random-model`: a model's true shape with random weights, to measure costs on."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from draftline.bench.random_weights import LLAMA_1B, LLAMA_8B, write_random
from draftline.commands.terminal.reporter import TerminalReporter
from draftline.errors import InputError
from draftline.models import synthetic

SHAPES = {
    "llama-3.1-8b": LLAMA_8B,
    "llama-3.2-1b": LLAMA_1B,
    # Six of its 48 layers, and the same share of its vocabulary.
    "qwen3-30b-a3b": synthetic.Shape(
        layers=6,
        width=2048,
        hidden=768,
        heads=32,
        kv_heads=4,
        head_size=128,
        experts=128,
        experts_used=8,
        vocabulary=18992,
    ),
}


def random_model(
    path: Annotated[Path, typer.Argument(help="The GGUF to write.")],
    shape: Literal["llama-3.1-8b", "llama-3.2-1b", "qwen3-30b-a3b"] = "llama-3.1-8b",
    quant: Literal["Q8_0", "Q4_K_M", "Q4_0"] = "Q8_0",
) -> None:
    """Write a GGUF that costs what the real model costs, and says nothing sensible."""
    if path.exists():
        raise InputError(f"{path} exists already: delete it, or choose another name.")
    with TerminalReporter().progress(f"Writing {path.name}"):
        write_random(path, SHAPES[shape], quant)
