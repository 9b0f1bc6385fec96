"""Lists the tensors that a model's config calls for, and makes each from the safetensors."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from draftline.errors import InputError
from draftline.models.convert.config import Config
from draftline.models.convert.safetensors import Tensor

_UNNEEDED = re.compile(r".*\.inv_freq|lm_head\.weight|pooler\..*")
"""Old checkpoints store RoPE's table, and some a copy of tied embeddings. BERT's pooler only classifies."""


class Slot(NamedTuple):
    """A tensor of the GGUF (`target`, of `shape`), and the one in the safetensors that it is made from."""

    source: str
    target: str
    shape: tuple[int, ...]
    rope_heads: int = 0
    half: int | None = None
    """Set if the source holds two matrices for each expert, one below the other."""
    is_optional: bool = False

    @property
    def source_shape(self) -> tuple[int, ...]:
        return self.shape if self.half is None else (self.shape[0], 2 * self.shape[1], self.shape[2])

    @property
    def is_float32(self) -> bool:
        """llama.cpp keeps vectors and a few small matrices at full precision."""
        return len(self.shape) == 1 or self.target.split(".")[-2] in (
            "ffn_gate_inp",
            "position_embd",
            "token_types",
        )

    def read(self, tensor: Tensor) -> NDArray[Any]:
        data = tensor.read_float32() if self.is_float32 else tensor.read()
        if self.half is not None:
            return np.ascontiguousarray(np.split(data, 2, axis=1)[self.half])
        return _pair_rope_rows(data, self.rope_heads) if self.rope_heads else data


def match(
    wanted: Iterable[Slot], tensors: dict[str, Tensor], name: str, title: str
) -> list[tuple[Slot, Tensor]]:
    """Pairs each slot with its source. Raises if a tensor is missing, misshapen or left over."""
    plan = []
    for slot in wanted:
        tensor = tensors.get(slot.source)
        if tensor is None and slot.is_optional:
            continue
        if tensor is None or tensor.shape != slot.source_shape:
            raise InputError(
                f"{name} has no {slot.source} of shape {list(slot.source_shape)}, which its config.json "
                "calls for: download all of its files again, or use a GGUF of the model."
            )
        plan.append((slot, tensor))
    used = {slot.source for slot, _ in plan}
    for extra in tensors:
        if extra not in used and not _UNNEEDED.fullmatch(extra):
            raise InputError(
                f"{name} has a tensor that {title} does not have in llama.cpp, {extra}: "
                "use a GGUF of the model."
            )
    return plan


def slots(config: Config) -> Iterator[Slot]:
    width = config.hidden_size
    yield Slot("model.embed_tokens.weight", "token_embd.weight", (config.vocab_size, width))
    yield Slot("model.norm.weight", "output_norm.weight", (width,))
    if not config.tie_word_embeddings:
        yield Slot("lm_head.weight", "output.weight", (config.vocab_size, width))
    parts = [*_attention(config), *_feed_forward(config)]
    for layer in range(config.num_hidden_layers):
        for part in parts:
            source, target = f"model.layers.{layer}.{part.source}", f"blk.{layer}.{part.target}"
            yield part._replace(source=f"{source}.weight", target=f"{target}.weight")
            if part.target in config.architecture.biases:
                # Checkpoints that ask for attention biases often have none on the output.
                is_needed = config.attention_bias and part.target in ("attn_q", "attn_k", "attn_v")
                yield part._replace(
                    source=f"{source}.bias",
                    target=f"{target}.bias",
                    shape=part.shape[:1],
                    is_optional=not is_needed,
                )


def _attention(config: Config) -> Iterator[Slot]:
    width, head = config.hidden_size, config.head_size
    heads, kv_heads = config.num_attention_heads, config.kv_heads
    pairs = config.architecture.pairs_rope_rows
    yield Slot("input_layernorm", "attn_norm", (width,))
    yield Slot("self_attn.q_proj", "attn_q", (heads * head, width), heads if pairs else 0)
    yield Slot("self_attn.k_proj", "attn_k", (kv_heads * head, width), kv_heads if pairs else 0)
    yield Slot("self_attn.v_proj", "attn_v", (kv_heads * head, width))
    yield Slot("self_attn.o_proj", "attn_output", (width, heads * head))
    if config.architecture.has_head_norms:
        yield Slot("self_attn.q_norm", "attn_q_norm", (head,))
        yield Slot("self_attn.k_norm", "attn_k_norm", (head,))


def _feed_forward(config: Config) -> Iterator[Slot]:
    width, hidden, experts = config.hidden_size, config.intermediate_size, config.num_local_experts
    yield Slot("post_attention_layernorm", "ffn_norm", (width,))
    if config.architecture.has_experts:
        yield Slot("block_sparse_moe.router.layer", "ffn_gate_inp", (experts, width))
        yield Slot("block_sparse_moe.input_linear", "ffn_gate_exps", (experts, hidden, width), half=0)
        yield Slot("block_sparse_moe.input_linear", "ffn_up_exps", (experts, hidden, width), half=1)
        yield Slot("block_sparse_moe.output_linear", "ffn_down_exps", (experts, width, hidden))
    else:
        yield Slot("mlp.gate_proj", "ffn_gate", (hidden, width))
        yield Slot("mlp.up_proj", "ffn_up", (hidden, width))
        yield Slot("mlp.down_proj", "ffn_down", (width, hidden))


def _pair_rope_rows(data: NDArray[Any], heads: int) -> NDArray[Any]:
    """Hugging Face rotates row i of a head with row i + half; llama.cpp rotates neighbouring rows.

    Without this the model loads, and is wrong.
    """
    size = len(data) // heads
    within = np.arange(size) // 2 + np.arange(size) % 2 * (size // 2)
    reordered: NDArray[Any] = data[(np.arange(heads)[:, None] * size + within).ravel()]
    return reordered
