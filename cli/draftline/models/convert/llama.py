"""Write a Llama model's safetensors as an unquantized GGUF, one tensor in memory at a time."""

import math
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from draftline.errors import InputError
from draftline.models.convert.config import LlamaConfig
from draftline.models.convert.safetensors import Tensor, read_index
from draftline.models.convert.tokenizer import Tokenizer, read_tokenizer
from draftline.models.header import Header, Matrix, parse_header
from draftline.reporting import Advance

_MOST_TENSORS = 100_000


@dataclass(frozen=True)
class _Slot:
    """A tensor that Llama has, with its name in the safetensors (`source`) and in the GGUF (`target`)."""

    source: str
    target: str
    shape: tuple[int, ...]
    rope_heads: int = 0
    optional: bool = False


def describe(folder: Path, name: str) -> tuple[LlamaConfig, Tokenizer]:
    """Read everything but the weights. Raises if the model cannot be converted."""
    config = LlamaConfig.read(folder, name)
    return config, read_tokenizer(folder, config.vocab_size, name)


def foresee(folder: Path, name: str, quant: str, target: Path) -> Header:
    """Predict the converted model's header. Its sizes are a little low for a mix such as Q4_K_M."""
    config, tokenizer = describe(folder, name)
    with (
        tempfile.TemporaryDirectory() as scratch,
        closing(gguf.GGUFWriter(path := Path(scratch, "h"), "llama")) as writer,
    ):
        writer.add_name(Path(name).name)
        config.write(writer)
        tokenizer.write(writer)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        header = parse_header(target, path.read_bytes(), None)
    kind = gguf.GGMLQuantizationType[re.sub(r"(?<=_K)_[SML]$", "", quant)]
    block, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    for slot in islice(_slots(config), _MOST_TENSORS):
        if len(slot.shape) > 1:
            header.matrices[slot.target] = Matrix(
                kind.name, math.prod(slot.shape) * block_bytes // block, False
            )
    return header


def write_gguf(folder: Path, weights: Sequence[str], name: str, target: Path, advance: Advance) -> None:
    """Matrices keep the format they are stored in, so nothing is rounded before the quantizer."""
    config, tokenizer = describe(folder, name)
    tensors = {key: tensor for file in weights for key, tensor in read_index(folder / file).items()}
    plan = _match(config, tensors, name)

    writer = gguf.GGUFWriter(target, "llama")
    try:
        writer.add_name(Path(name).name)
        config.write(writer)
        tokenizer.write(writer)
        divisors = config.rope_divisors()
        if divisors is not None:
            writer.add_tensor_info("rope_freqs.weight", divisors.shape, divisors.dtype, divisors.nbytes)
        for slot, tensor in plan:
            dtype, kind = (tensor.dtype, tensor.format) if len(slot.shape) > 1 else (np.dtype("<f4"), "F32")
            size = int(np.prod(slot.shape)) * dtype.itemsize
            writer.add_tensor_info(slot.target, slot.shape, dtype, size, gguf.GGMLQuantizationType[kind])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        if divisors is not None:
            writer.write_tensor_data(divisors)
        for done, (slot, tensor) in enumerate(plan, 1):
            data = tensor.read() if len(slot.shape) > 1 else tensor.read_float32()
            writer.write_tensor_data(_pair_rope_rows(data, slot.rope_heads) if slot.rope_heads else data)
            advance(done, len(plan))
    finally:
        writer.close()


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
        if tensor is None and slot.optional:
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
                yield _Slot(
                    f"{source}.bias", f"{target}.bias", part.shape[:1], part.rope_heads, optional=True
                )
