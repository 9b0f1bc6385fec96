"""Write a Llama model's safetensors as an unquantized GGUF, one tensor in memory at a time."""

import math
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from numpy.typing import NDArray

from draftline.errors import InputError
from draftline.models.convert.config import LlamaConfig
from draftline.models.convert.safetensors import Tensor, read_index
from draftline.models.convert.tokenizer import write_tokenizer
from draftline.models.formats import SIZES
from draftline.models.header import Header, Matrix, parse_header
from draftline.reporting import Advance


class _Slot(NamedTuple):
    """A tensor that Llama has, with its name in the safetensors (`source`) and in the GGUF (`target`)."""

    source: str
    target: str
    shape: tuple[int, ...]
    rope_heads: int = 0


def predict_header(folder: Path, name: str, quant: str, target: Path) -> Header:
    """Predict the converted model's header. Its sizes are a little low for a mix such as Q4_K_M."""
    config, writer = _described(folder, name)
    with tempfile.TemporaryDirectory() as scratch, closing(writer):
        writer.write_header_to_file(path := Path(scratch, "header"))
        writer.write_kv_data_to_file()
        header = parse_header(target, path.read_bytes(), path.stat().st_size, {})
    kind = re.sub(r"(?<=_K)_[SML]$", "", quant)
    for slot in _slots(config):
        if len(slot.shape) > 1:
            size = math.prod(slot.shape) * SIZES[kind].bytes // SIZES[kind].weights
            header.matrices[slot.target] = Matrix(kind, size, False)
    return header


def write_gguf(folder: Path, weights: Sequence[str], name: str, target: Path, advance: Advance) -> None:
    """Matrices keep the format they are stored in, so nothing is rounded before the quantizer."""
    config, writer = _described(folder, name)
    tensors = {key: tensor for file in weights for key, tensor in read_index(folder / file).items()}
    plan = _match(config, tensors, name)
    if (divisors := config.rope_divisors()) is not None:
        writer.add_tensor_info("rope_freqs.weight", divisors.shape, divisors.dtype, divisors.nbytes)
    for slot, tensor in plan:
        dtype, kind = (tensor.dtype, tensor.format) if len(slot.shape) > 1 else (np.dtype("<f4"), "F32")
        size = math.prod(slot.shape) * dtype.itemsize
        writer.add_tensor_info(slot.target, slot.shape, dtype, size, gguf.GGMLQuantizationType[kind])
    with closing(writer):
        writer.write_header_to_file(target)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        if divisors is not None:
            writer.write_tensor_data(divisors)
        for done, (slot, tensor) in enumerate(plan, 1):
            data = tensor.read() if len(slot.shape) > 1 else tensor.read_float32()
            writer.write_tensor_data(_pair_rope_rows(data, slot.rope_heads) if slot.rope_heads else data)
            advance(done, len(plan))


def _described(folder: Path, name: str) -> tuple[LlamaConfig, gguf.GGUFWriter]:
    """Returns a writer that has everything but the weights. Raises if the model cannot be converted."""
    config, writer = LlamaConfig.read(folder, name), gguf.GGUFWriter(None, "llama")
    writer.add_name(Path(name).name)
    config.write(writer)
    write_tokenizer(writer, folder, config.vocab_size, name)
    return config, writer


def _pair_rope_rows(data: NDArray[Any], heads: int) -> NDArray[Any]:
    """Hugging Face rotates row i of a head with row i + half; llama.cpp rotates neighbouring rows.

    Without this the model loads, and is wrong.
    """
    size = len(data) // heads
    within = np.arange(size) // 2 + np.arange(size) % 2 * (size // 2)
    reordered: NDArray[Any] = data[(np.arange(heads)[:, None] * size + within).ravel()]
    return reordered


def _match(config: LlamaConfig, tensors: dict[str, Tensor], name: str) -> list[tuple[_Slot, Tensor]]:
    plan = []
    for slot in _slots(config):
        tensor = tensors.pop(slot.source, None)
        if tensor is None and slot.source.endswith(".bias"):
            continue
        if tensor is None or tensor.shape != slot.shape:
            raise InputError(
                f"{name} has no {slot.source} of shape {list(slot.shape)}, which its config.json calls for: "
                "download all of its files again."
            )
        plan.append((slot, tensor))
    for extra in tensors:
        # Old checkpoints store RoPE's table, and some store a copy of tied embeddings.
        if not extra.endswith(".inv_freq") and extra != "lm_head.weight":
            raise InputError(f"{name} has a tensor that Llama does not, {extra}: use a GGUF of the model.")
    return plan


def _slots(config: LlamaConfig) -> Iterator[_Slot]:
    width, hidden = config.hidden_size, config.intermediate_size
    heads, kv_heads, head = config.num_attention_heads, config.kv_heads, config.head_size
    yield _Slot("model.embed_tokens.weight", "token_embd.weight", (config.vocab_size, width))
    yield _Slot("model.norm.weight", "output_norm.weight", (width,))
    if not config.tie_word_embeddings:
        yield _Slot("lm_head.weight", "output.weight", (config.vocab_size, width))
    parts = [
        _Slot("input_layernorm", "attn_norm", (width,)),
        _Slot("self_attn.q_proj", "attn_q", (heads * head, width), heads),
        _Slot("self_attn.k_proj", "attn_k", (kv_heads * head, width), kv_heads),
        _Slot("self_attn.v_proj", "attn_v", (kv_heads * head, width)),
        _Slot("self_attn.o_proj", "attn_output", (width, heads * head)),
        _Slot("post_attention_layernorm", "ffn_norm", (width,)),
        _Slot("mlp.gate_proj", "ffn_gate", (hidden, width)),
        _Slot("mlp.up_proj", "ffn_up", (hidden, width)),
        _Slot("mlp.down_proj", "ffn_down", (width, hidden)),
    ]
    for layer in range(config.num_hidden_layers):
        for part in parts:
            source, target = f"model.layers.{layer}.{part.source}", f"blk.{layer}.{part.target}"
            yield _Slot(f"{source}.weight", f"{target}.weight", part.shape, part.rope_heads)
            if len(part.shape) > 1:
                yield _Slot(f"{source}.bias", f"{target}.bias", part.shape[:1], part.rope_heads)
