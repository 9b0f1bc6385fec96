"""Reads how a model scales RoPE, and writes that as llama.cpp takes it."""

import gguf
import numpy as np
from numpy.typing import NDArray
from pydantic import AliasChoices, BaseModel, Field, PositiveFloat, PositiveInt

# Transformers' defaults for settings that draftline does not carry over. Any other value is refused.
_USUAL = {"partial_rotary_factor": 1, "beta_fast": 32, "beta_slow": 1, "truncate": True}


class Rope(BaseModel, extra="allow"):
    kind: str = Field("default", validation_alias=AliasChoices("rope_type", "type"))
    rope_theta: PositiveFloat | None = None
    factor: PositiveFloat = 1.0
    low_freq_factor: PositiveFloat = 1.0
    high_freq_factor: PositiveFloat = 4.0
    original_max_position_embeddings: PositiveInt = Field(8192, le=2**31)

    def oddity(self, kinds: tuple[str, ...]) -> str | None:
        """Describes the scaling if it cannot be converted for an architecture that has only `kinds`."""
        if self.kind not in kinds:
            return f"{self.kind} RoPE"
        for key, value in (self.model_extra or {}).items():
            if key != "type" and value not in (None, _USUAL.get(key)):
                return f"{self.kind} RoPE with its own {key}"
        for key in ("factor", "original_max_position_embeddings"):
            if self.kind == "yarn" and key not in self.model_fields_set:
                return f"yarn RoPE with no {key}"
        return None

    def write(self, writer: gguf.GGUFWriter) -> None:
        if self.kind in ("linear", "yarn"):
            writer.add_rope_scaling_type(gguf.RopeScalingType(self.kind))
            writer.add_rope_scaling_factor(self.factor)
        if self.kind == "yarn":
            writer.add_rope_scaling_orig_ctx_len(self.original_max_position_embeddings)

    def divisors(self, base: float, head_size: int) -> NDArray[np.float32] | None:
        """Returns the divisor of each frequency under Llama 3's scaling, or None for any other scaling.

        The fewer turns a frequency makes within the original context, the more it is slowed.
        """
        if self.kind != "llama3":
            return None
        frequencies = base ** -(np.arange(0, head_size, 2) / head_size)
        turns = self.original_max_position_embeddings * frequencies / (2 * np.pi)
        speed = np.interp(turns, [self.low_freq_factor, self.high_freq_factor], [1 / self.factor, 1])
        return np.asarray(1 / speed, np.float32)
