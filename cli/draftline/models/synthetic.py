"""Llama-shaped GGUFs whose weights mean nothing, for measuring what a pass costs."""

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
    """Whether the output shares the embeddings."""


def zeros(kind: GGMLQuantizationType, rows: int, columns: int) -> NDArray[np.uint8]:
    """Valid in every format, and multiplied no faster than any other weights."""
    return np.zeros(gguf.quant_shape_to_byte_shape((rows, columns), kind), np.uint8)


def write(path: Path, shape: Shape, format_of: Callable[[str], GGMLQuantizationType], fill: Fill) -> None:
    """`format_of` takes a tensor's name."""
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
            writer.write_tensor_data(
                fill(format_of(name), *size) if len(size) > 1 else np.ones(size, np.float32)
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
    writer.add_layer_norm_rms_eps(1e-5)
    tokens = dict.fromkeys(("<unk>", "<s>", "</s>"), TokenType.CONTROL)
    tokens |= {f"<0x{byte:02X}>": TokenType.BYTE for byte in range(256)}
    tokens |= {f"▁{token}": TokenType.NORMAL for token in range(len(tokens), shape.vocabulary)}
    writer.add_chat_template("{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}assistant:")
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(tokens))
    writer.add_token_types(list(tokens.values()))


def _tensors(shape: Shape) -> Iterator[tuple[str, tuple[int, ...]]]:
    width, cached = shape.width, shape.width // shape.heads * shape.kv_heads
    yield from dict.fromkeys(
        ["token_embd"] + ["output"] * (not shape.tied), (shape.vocabulary, width)
    ).items()
    yield "output_norm", (width,)
    layer = {
        **dict.fromkeys(("attn_norm", "ffn_norm"), (width,)),
        **dict.fromkeys(("attn_q", "attn_output"), (width, width)),
        **dict.fromkeys(("attn_k", "attn_v"), (cached, width)),
        **dict.fromkeys(("ffn_gate", "ffn_up"), (shape.hidden, width)),
        "ffn_down": (width, shape.hidden),
    }
    for index in range(shape.layers):
        yield from ((f"blk.{index}.{name}", size) for name, size in layer.items())
