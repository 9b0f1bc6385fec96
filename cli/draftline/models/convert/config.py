"""Read a Llama model's shape from its `config.json`, and write it as GGUF metadata."""

import json
from pathlib import Path
from typing import Any, Self

import gguf
import numpy as np
from numpy.typing import NDArray
from pydantic import AliasChoices, BaseModel, Field, PositiveFloat, PositiveInt, ValidationError

from draftline.errors import InputError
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


class Rope(BaseModel):
    kind: str = Field("default", validation_alias=AliasChoices("rope_type", "type"))
    rope_theta: PositiveFloat | None = None
    factor: PositiveFloat = 1.0
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    original_max_position_embeddings: PositiveInt = 8192


class LlamaConfig(BaseModel):
    hidden_size: PositiveInt = Field(le=2**20)
    intermediate_size: PositiveInt = Field(le=2**22)
    num_hidden_layers: PositiveInt = Field(le=512)
    num_attention_heads: PositiveInt = Field(le=2**12)
    num_key_value_heads: PositiveInt | None = None
    head_dim: PositiveInt | None = None
    vocab_size: PositiveInt = Field(le=2**22)
    max_position_embeddings: PositiveInt = Field(2048, le=2**31)
    rms_norm_eps: PositiveFloat = 1e-6
    rope_theta: PositiveFloat = 10000.0
    rope_scaling: Rope | None = None
    rope_parameters: Rope | None = None
    tie_word_embeddings: bool = False
    hidden_act: str = "silu"

    @classmethod
    def read(cls, folder: Path, name: str) -> Self:
        """`name` is what errors call the model."""
        raw = read_json(folder / "config.json")
        declared = raw.get("architectures") or [raw.get("model_type", "unnamed")]
        architecture = str(declared[0] if isinstance(declared, list) else declared)
        if architecture.lower() not in ("llamaforcausallm", "llama"):
            raise InputError(
                f"{name} is a {architecture} model, and only Llama can be converted: {_USE_GGUF}."
            )
        if raw.get("quantization_config"):
            raise InputError(f"{name} is already quantized for another engine: {_USE_GGUF}.")
        try:
            config = cls.model_validate(raw)
        except ValidationError as error:
            key = ".".join(map(str, error.errors()[0]["loc"]))
            raise InputError(f"The config.json of {name} has no usable {key}: download it again.") from None
        if config.rope.kind not in ("default", "linear", "llama3"):
            raise InputError(f"{name} uses {config.rope.kind} RoPE, which cannot be converted: {_USE_GGUF}.")
        if config.hidden_act != "silu":
            raise InputError(f"{name} uses {config.hidden_act}, where Llama has silu: {_USE_GGUF}.")
        return config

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

    def write(self, writer: gguf.GGUFWriter) -> None:
        writer.add_block_count(self.num_hidden_layers)
        writer.add_context_length(self.max_position_embeddings)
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
        if self.rope.kind == "linear":
            writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
            writer.add_rope_scaling_factor(self.rope.factor)

    def rope_divisors(self) -> NDArray[np.float32] | None:
        """Returns the divisor of each RoPE frequency under Llama 3's scaling, or None for any other scaling.

        The fewer turns a frequency makes within the original context, the more it is slowed.
        """
        rope = self.rope
        if rope.kind != "llama3":
            return None
        frequencies = self.rope_base ** -(np.arange(0, self.head_size, 2) / self.head_size)
        turns = rope.original_max_position_embeddings * frequencies / (2 * np.pi)
        speed = np.interp(turns, [rope.low_freq_factor, rope.high_freq_factor], [1 / rope.factor, 1])
        return np.asarray(1 / speed, np.float32)
