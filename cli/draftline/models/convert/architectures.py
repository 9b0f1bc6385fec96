"""The Llama-like architectures that can be converted. A new one is a row of `ARCHITECTURES`.

A row says how a model differs from Llama, and what llama.cpp's code for it can load.
"""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

_QKV = ("attn_q", "attn_k", "attn_v")
_ATTENTION = (*_QKV, "attn_output")


class Architecture(NamedTuple):
    title: str
    source: str
    """Transformers' name for it, which is the `model_type`, and the class without `ForCausalLM`."""
    target: str
    """llama.cpp's name for it."""
    defaults: Mapping[str, Any] = {}
    """What Transformers takes for a key that `config.json` lacks, where that is not as for Llama."""
    biases: tuple[str, ...] = (*_ATTENTION, "ffn_gate", "ffn_up", "ffn_down")
    """The matrices that may have a bias."""
    ropes: tuple[str, ...] = ("default", "linear", "yarn", "llama3")
    pairs_rope_rows: bool = True
    """Whether llama.cpp rotates neighbouring rows of a head, and not its two halves."""
    window: Literal["never", "always", "if asked"] = "never"
    """When Transformers applies the config's `sliding_window`."""
    no_rope_step: int = 0
    """Every so many layers, one has no RoPE."""
    has_head_norms: bool = False
    has_multipliers: bool = False
    has_experts: bool = False
    has_own_head_size: bool = True
    """Whether the heads together may be wider or narrower than the model."""
    pre_tokenizers: Mapping[str, str] = {}
    """Where llama.cpp's converter gives the family's pre-tokenizer another name than its rules suggest."""
    has_extras: bool = True
    """Whether to write the makers' sampling settings and the tokenizer's text clean-up."""


_OWN_ROPES = ("default", "linear", "yarn")
_QWEN = Architecture(
    title="Qwen",
    source="",
    target="",
    defaults={"max_position_embeddings": 32768, "sliding_window": 4096},
    biases=_QKV,
    ropes=_OWN_ROPES,
    pairs_rope_rows=False,
    window="if asked",
)
_GRANITE = Architecture(
    title="Granite",
    source="granite",
    target="granite",
    has_multipliers=True,
    pre_tokenizers={"gpt-2": "refact", "smollm": "refact", "llama-bpe": "dbrx"},
)

ARCHITECTURES = (
    # Extras would make a Llama answer differently from the same model converted by an earlier release.
    Architecture(title="Llama", source="llama", target="llama", has_extras=False),
    Architecture(
        title="Mistral",
        source="mistral",
        target="llama",
        defaults={"num_key_value_heads": 8, "max_position_embeddings": 131072, "sliding_window": 4096},
        window="always",
    ),
    _QWEN._replace(
        title="Qwen 2",
        source="qwen2",
        target="qwen2",
        defaults={**_QWEN.defaults, "attention_bias": True},
        has_own_head_size=False,
    ),
    _QWEN._replace(
        title="Qwen 3",
        source="qwen3",
        target="qwen3",
        defaults={**_QWEN.defaults, "head_dim": 128},
        has_head_norms=True,
    ),
    Architecture(
        title="SmolLM3",
        source="smollm3",
        target="smollm3",
        defaults={
            "num_key_value_heads": 4,
            "max_position_embeddings": 32768,
            "rope_theta": 2e6,
            "tie_word_embeddings": True,
        },
        biases=_QKV,
        ropes=_OWN_ROPES,
        window="if asked",
        no_rope_step=4,
        pre_tokenizers={"llama-bpe": "smaug-bpe"},  # The same rules, but with no BOS token.
    ),
    _GRANITE,
    _GRANITE._replace(
        title="Granite MoE", source="granitemoe", target="granitemoe", biases=_ATTENTION, has_experts=True
    ),
)


def architecture_of(declared: str) -> Architecture | None:
    """`declared` is a class such as `Qwen3ForCausalLM`, or a `model_type`."""
    source = declared.lower().removesuffix("forcausallm")
    return next((one for one in ARCHITECTURES if one.source == source), None)
