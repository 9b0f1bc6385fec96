"""Read a model's shape from its `config.json`, and write it as GGUF metadata."""

import json
from pathlib import Path
from typing import Any, Self

import gguf
from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, ValidationError

from draftline.errors import InputError
from draftline.models.convert.architectures import ARCHITECTURES, Architecture, architecture_of
from draftline.models.convert.rope import Rope
from draftline.text.files import read_text

_MAX_JSON_BYTES = 256 * 2**20
_USE_GGUF = "use a GGUF of the model"


def read_json(path: Path) -> dict[str, Any]:
    try:
        value = json.loads(read_text(path, "model's file", _MAX_JSON_BYTES))
    except (ValueError, RecursionError):
        value = None
    if not isinstance(value, dict):
        raise InputError(f"{path} is not a JSON object: download it again.")
    return value


class Config(BaseModel):
    architecture: Architecture
    hidden_size: PositiveInt = Field(le=2**20)
    intermediate_size: PositiveInt = Field(le=2**22)
    num_hidden_layers: PositiveInt = Field(le=512)
    num_attention_heads: PositiveInt = Field(le=2**12)
    num_key_value_heads: PositiveInt | None = Field(None, le=2**12)
    head_dim: PositiveInt | None = Field(None, le=2**20)
    vocab_size: PositiveInt = Field(le=2**22)
    max_position_embeddings: PositiveInt = Field(2048, le=2**31)
    rms_norm_eps: PositiveFloat = 1e-6
    rope_theta: PositiveFloat = 10000.0
    rope_scaling: Rope | None = None
    rope_parameters: Rope | None = None
    partial_rotary_factor: float | None = None
    tie_word_embeddings: bool = False
    hidden_act: str = "silu"
    attention_bias: bool | None = None
    is_causal: bool | None = None
    use_bidirectional_attention: bool | None = None
    # Transformers reads each of the rest only for some architectures, and so does draftline.
    sliding_window: int | None = None
    use_sliding_window: bool | None = None
    layer_types: list[str] | None = None
    no_rope_layers: list[int] | None = None
    no_rope_layer_interval: int = 4
    num_local_experts: PositiveInt = Field(8, le=512)
    num_experts_per_tok: PositiveInt = 2
    attention_multiplier: PositiveFloat = 1.0
    embedding_multiplier: PositiveFloat = 1.0
    residual_multiplier: PositiveFloat = 1.0
    logits_scaling: PositiveFloat = 1.0

    @classmethod
    def read(cls, folder: Path, name: str) -> Self:
        """`name` is what errors call the model."""
        raw = read_json(folder / "config.json")
        declared = raw.get("architectures") or [raw.get("model_type", "unnamed")]
        declared = str(declared[0] if isinstance(declared, list) else declared)
        if (architecture := architecture_of(declared)) is None:
            *most, last = (one.title for one in ARCHITECTURES)
            raise InputError(
                f"{name} is a {declared} model, and only {', '.join(most)} and {last} can be converted: "
                f"{_USE_GGUF}."
            )
        if raw.get("quantization_config"):
            raise InputError(f"{name} is already quantized for another engine: {_USE_GGUF}.")
        try:
            config = cls.model_validate({**architecture.defaults, **raw, "architecture": architecture})
        except ValidationError as error:
            key = ".".join(map(str, error.errors()[0]["loc"]))
            raise InputError(f"The config.json of {name} has no usable {key}: download it again.") from None
        if oddity := config._oddity():
            raise InputError(
                f"{name} uses {oddity}, which cannot be converted for {architecture.title}: {_USE_GGUF}."
            )
        return config

    def _oddity(self) -> str | None:
        """Describes what llama.cpp would compute otherwise than Transformers does, if anything."""
        architecture = self.architecture
        if self.hidden_act != "silu":
            return f"{self.hidden_act} in place of silu"
        if self.is_causal is False or self.use_bidirectional_attention:
            return "attention to later tokens"
        if self.partial_rotary_factor not in (None, 1):
            return "RoPE on part of each head"
        if (
            not architecture.has_own_head_size
            and self.head_size * self.num_attention_heads != self.hidden_size
        ):
            return "a head_dim of its own"
        if architecture.has_experts and self.num_experts_per_tok > self.num_local_experts:
            return "more experts for a token than it has"
        if step := architecture.no_rope_step:
            has_rope = [int(layer % step > 0) for layer in range(1, self.num_hidden_layers + 1)]
            given = self.no_rope_layers
            if given[: len(has_rope)] != has_rope if given else self.no_rope_layer_interval != step:
                return "its own choice of no_rope_layers"
        return self.rope.oddity(architecture.ropes)

    @property
    def rope(self) -> Rope:
        return self.rope_parameters or self.rope_scaling or Rope.model_validate({})

    @property
    def rope_base(self) -> float:
        return self.rope.rope_theta or self.rope_theta

    @property
    def kv_heads(self) -> int:
        return self.num_key_value_heads or self.num_attention_heads

    @property
    def head_size(self) -> int:
        return self.head_dim or self.hidden_size // self.num_attention_heads

    @property
    def context_length(self) -> int:
        """llama.cpp has no sliding window for these architectures, so it is right only within the window."""
        is_asked = self.use_sliding_window or "sliding_attention" in (self.layer_types or ())
        slides = self.architecture.window == "always" or (self.architecture.window == "if asked" and is_asked)
        if slides and self.sliding_window and self.sliding_window > 0:
            return min(self.sliding_window, self.max_position_embeddings)
        return self.max_position_embeddings

    def write(self, writer: gguf.GGUFWriter) -> None:
        writer.add_block_count(self.num_hidden_layers)
        writer.add_context_length(self.context_length)
        writer.add_embedding_length(self.hidden_size)
        writer.add_feed_forward_length(self.intermediate_size)
        writer.add_head_count(self.num_attention_heads)
        writer.add_head_count_kv(self.kv_heads)
        writer.add_key_length(self.head_size)
        writer.add_value_length(self.head_size)
        writer.add_layer_norm_rms_eps(self.rms_norm_eps)
        writer.add_vocab_size(self.vocab_size)
        writer.add_rope_dimension_count(self.head_size)
        writer.add_rope_freq_base(self.rope_base)
        self.rope.write(writer)
        if self.architecture.has_experts:
            writer.add_expert_count(self.num_local_experts)
            writer.add_expert_used_count(self.num_experts_per_tok)
        if self.architecture.has_multipliers:
            writer.add_attention_scale(self.attention_multiplier)
            writer.add_embedding_scale(self.embedding_multiplier)
            writer.add_residual_scale(self.residual_multiplier)
            writer.add_logit_scale(self.logits_scaling)
