"""`scripts/bench random-model`: a model's true shape with random weights, to measure costs on."""

from pathlib import Path
from typing import Annotated, Literal

import gguf
import numpy as np
import typer
from gguf import GGMLQuantizationType
from numpy.typing import NDArray

from draftline.backend.kernels.reference import random_weights
from draftline.commands.terminal.reporter import TerminalReporter
from draftline.errors import InputError
from lab import synthetic

SHAPES = {
    "llama-3.1-8b": synthetic.Shape(
        layers=32, width=4096, hidden=14336, heads=32, kv_heads=8, vocabulary=128256
    ),
    "llama-3.2-1b": synthetic.Shape(
        layers=16, width=2048, hidden=8192, heads=32, kv_heads=8, vocabulary=128256, tied=True
    ),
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


def write_random(path: Path, shape: synthetic.Shape, quant: str) -> None:
    rng = np.random.default_rng(0)

    def fill(kind: GGMLQuantizationType, rows: int, columns: int) -> NDArray[np.uint8]:
        # Scaled so that a product keeps the size of its input, as a trained model's roughly does.
        spread = gguf.dequantize(random_weights(rng, kind, 16, columns, scale=1), kind).std()
        return random_weights(rng, kind, rows, columns, scale=float(1 / spread / np.sqrt(columns)))

    def format_of(name: str) -> GGMLQuantizationType:
        if name.endswith("gate_inp"):
            return GGMLQuantizationType.F32
        # Four-bit quants spend six bits on the output, and Q4_K_M also on two matrices in half of the layers.
        finer = quant != "Q8_0" and name == ("token_embd" if shape.tied else "output")
        if quant == "Q4_K_M" and ("attn_v" in name or "ffn_down" in name):
            finer = int(name.split(".")[1]) % 2 == 0
        return GGMLQuantizationType["Q6_K" if finer else quant.removesuffix("_M")]

    try:
        synthetic.write(path, shape, format_of, fill)
    except BaseException:
        path.unlink(missing_ok=True)
        raise
