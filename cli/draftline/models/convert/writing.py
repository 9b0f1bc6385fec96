"""Write a model's safetensors as an unquantized GGUF, one tensor in memory at a time."""

import math
import re
import tempfile
from collections.abc import Iterable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from draftline.models.convert import bert
from draftline.models.convert.config import Config, read_json
from draftline.models.convert.safetensors import read_index
from draftline.models.convert.tensors import Slot, match, slots
from draftline.models.convert.tokenizer import write_tokenizer
from draftline.models.formats import SIZES
from draftline.models.header import Header, Matrix, parse_header
from draftline.reporting import Advance

_SAMPLING = {
    "temperature": "temp",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "penalty_repeat",
}
"""The sampling settings in `generation_config.json`, and GGUF's name for each."""


class _Described(NamedTuple):
    writer: gguf.GGUFWriter
    """It has everything but the weights."""
    slots: Iterable[Slot]
    title: str
    rope_divisors: NDArray[np.float32] | None = None


def predict_header(folder: Path, name: str, quant: str, target: Path) -> Header:
    """Predict the converted model's header. Its sizes are a little low for a mix such as Q4_K_M."""
    writer, wanted, *_ = _described(folder, name)
    with tempfile.TemporaryDirectory() as scratch, closing(writer):
        writer.write_header_to_file(path := Path(scratch, "header"))
        writer.write_kv_data_to_file()
        header = parse_header(target, path.read_bytes(), path.stat().st_size, {})
    kind = re.sub(r"(?<=_K)_[SML]$", "", quant)
    for slot in wanted:
        if len(slot.shape) > 1:
            stored = "F32" if slot.is_float32 else kind
            size = math.prod(slot.shape) * SIZES[stored].bytes // SIZES[stored].weights
            header.matrices[slot.target] = Matrix(stored, size, len(slot.shape) > 2)
    return header


def write_gguf(folder: Path, weights: Sequence[str], name: str, target: Path, advance: Advance) -> None:
    """Matrices keep the format they are stored in, so nothing is rounded before the quantizer."""
    writer, wanted, title, divisors = _described(folder, name)
    tensors = {key: tensor for file in weights for key, tensor in read_index(folder / file).items()}
    plan = match(wanted, tensors, name, title)
    if divisors is not None:
        writer.add_tensor_info("rope_freqs.weight", divisors.shape, divisors.dtype, divisors.nbytes)
    for slot, tensor in plan:
        dtype, kind = (np.dtype("<f4"), "F32") if slot.is_float32 else (tensor.dtype, tensor.format)
        size = math.prod(slot.shape) * dtype.itemsize
        writer.add_tensor_info(slot.target, slot.shape, dtype, size, gguf.GGMLQuantizationType[kind])
    with closing(writer):
        writer.write_header_to_file(target)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        if divisors is not None:
            writer.write_tensor_data(divisors)
        for done, (slot, tensor) in enumerate(plan, 1):
            writer.write_tensor_data(slot.read(tensor))
            advance(done, len(plan))


def _described(folder: Path, name: str) -> _Described:
    """Raises if the model cannot be converted."""
    if bert.is_embedding_model(folder):
        shape, writer = bert.described(folder, name)
        return _Described(writer, shape.slots(), "BERT")
    config = Config.read(folder, name)
    writer = gguf.GGUFWriter(None, config.architecture.target)
    writer.add_name(Path(name).name)
    config.write(writer)
    write_tokenizer(writer, folder, config, name)
    if config.architecture.has_extras and (path := folder / "generation_config.json").exists():
        _write_sampling(writer, read_json(path))
    divisors = config.rope.divisors(config.rope_base, config.head_size)
    return _Described(writer, slots(config), config.architecture.title, divisors)


def _write_sampling(writer: gguf.GGUFWriter, given: dict[str, Any]) -> None:
    for source, target in _SAMPLING.items():
        if isinstance(value := given.get(source), int | float) and abs(value) < 2**31:
            if target == "top_k":
                writer.add_int32(f"general.sampling.{target}", int(value))
            else:
                writer.add_float32(f"general.sampling.{target}", value)
