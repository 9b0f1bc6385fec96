"""Writes models that have the article's shapes and random weights. They cost what the real ones cost."""

import shutil
from dataclasses import replace
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType
from numpy.typing import NDArray

from draftline.backend import devices
from draftline.backend.kernels.reference import random_weights
from draftline.errors import RunError
from draftline.models import synthetic
from draftline.placement import memory
from draftline.reporting import Reporter
from draftline.text.sizes import size

LLAMA_8B = synthetic.Shape(layers=32, width=4096, hidden=14336, heads=32, kv_heads=8, vocabulary=128256)
LLAMA_1B = replace(LLAMA_8B, layers=16, width=2048, hidden=8192, tied=True)
_PAIR_BYTES = 9.9e9
_CUTS = (1, 2, 4, 8, 16)


def write_article_pair(folder: Path, reporter: Reporter, *, on_gpu: bool) -> tuple[Path, Path, int]:
    """Returns the main model, the draft, and by what their layers and vocabulary were divided to fit."""
    gpus = devices.local_gpus() if on_gpu else []
    room = 0.8 * max(gpu.free for gpu in gpus) if gpus else 0.6 * memory.available()
    room = min(room, 0.8 * shutil.disk_usage(folder).free)
    if not (cut := next((cut for cut in _CUTS if _PAIR_BYTES / cut < room), 0)):
        raise RunError(
            f"The report needs {size(int(_PAIR_BYTES / _CUTS[-1]))} free, in memory and on the disk of "
            f"{folder.parent}: make room, or name a smaller model with --model."
        )
    main, draft = folder / "random-8b.gguf", folder / "random-1b.gguf"
    for path, shape in ((main, LLAMA_8B), (draft, LLAMA_1B)):
        with reporter.progress(f"Writing {path.name}, which is deleted afterwards"):
            smaller = replace(shape, layers=shape.layers // cut, vocabulary=shape.vocabulary // cut)
            write_random(path, smaller, "Q8_0")
    return main, draft, cut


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
