"""Llama-shaped GGUFs whose weights mean nothing, for measuring what a pass costs."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np
from gguf import GGMLQuantizationType, TokenType
from numpy.typing import NDArray

Fill = Callable[[GGMLQuantizationType, int, int], NDArray[np.uint8]]
"""Takes a format, rows and columns, and gives the stored bytes of each row."""


@dataclass(frozen=True, kw_only=True)
class Shape:
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    vocabulary: int
    tied: bool = False
    """Whether the output matrix is the embedding matrix."""
    head_size: int = 0
    """0 means `width // heads`."""
    experts: int = 0
    experts_used: int = 0
    """In a mixture-of-experts model, `hidden` is the size of each expert."""


def write(path: Path, shape: Shape, format_of: Callable[[str], GGMLQuantizationType], fill: Fill) -> None:
    """Write the GGUF. `format_of` maps a matrix's name to its weight format."""
    writer = gguf.GGUFWriter(path, "llama")
    try:
        _describe(writer, shape)
        tensors = dict(_tensors(shape))
        for name, size in tensors.items():
            kind = format_of(name) if len(size) > 1 else GGMLQuantizationType.F32
            stored = gguf.quant_shape_to_byte_shape(size, kind)
            writer.add_tensor_info(f"{name}.weight", stored, np.dtype(np.uint8), int(np.prod(stored)), kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, size in tensors.items():
            rows, columns = math.prod(size[:-1]), size[-1]
            writer.write_tensor_data(
                fill(format_of(name), rows, columns) if rows > 1 else np.ones(size, np.float32)
            )
    finally:
        writer.close()


def _describe(writer: gguf.GGUFWriter, shape: Shape) -> None:
    writer.add_name("Synthetic weights, for measuring only")
    writer.add_block_count(shape.layers)
    writer.add_context_length(2**17)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.hidden)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    if shape.head_size:
        writer.add_key_length(shape.head_size)
        writer.add_value_length(shape.head_size)
    if shape.experts:
        writer.add_expert_count(shape.experts)
        writer.add_expert_used_count(shape.experts_used)
    writer.add_layer_norm_rms_eps(1e-5)
    tokens = dict.fromkeys(("<unk>", "<s>", "</s>"), TokenType.CONTROL)
    tokens |= {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)}
    tokens |= {f"▁{token}": TokenType.NORMAL for token in range(len(tokens), shape.vocabulary)}
    writer.add_chat_template("{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}assistant:")
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(tokens))
    writer.add_token_types(list(tokens.values()))


def _tensors(shape: Shape) -> Iterator[tuple[str, tuple[int, ...]]]:
    width, head = shape.width, shape.head_size or shape.width // shape.heads
    stack, suffix = ((shape.experts,), "_exps") if shape.experts else ((), "")
    yield "token_embd", (shape.vocabulary, width)
    if not shape.tied:
        yield "output", (shape.vocabulary, width)
    yield "output_norm", (width,)
    layer = {
        **dict.fromkeys(("attn_norm", "ffn_norm"), (width,)),
        "attn_q": (head * shape.heads, width),
        "attn_output": (width, head * shape.heads),
        **dict.fromkeys(("attn_k", "attn_v"), (head * shape.kv_heads, width)),
        **dict.fromkeys((f"ffn_gate{suffix}", f"ffn_up{suffix}"), (*stack, shape.hidden, width)),
        f"ffn_down{suffix}": (*stack, width, shape.hidden),
        **({"ffn_gate_inp": (shape.experts, width)} if shape.experts else {}),
    }
    for index in range(shape.layers):
        yield from ((f"blk.{index}.{name}", size) for name, size in layer.items())
