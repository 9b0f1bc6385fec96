"""Tells from headers which kind of trained head a file is, and whether it fits a main model."""

import re
from dataclasses import replace
from typing import Literal

from draftline.errors import InputError
from draftline.models.header import Header

Kind = Literal["MTP", "EAGLE-3", "DFlash", "assistant"]

# For these architectures, llama.cpp can output a layer's input. Asking one that cannot aborts the process.
_WITH_LAYER_INPUTS = (
    *("llama", "qwen3", "qwen3moe", "qwen3next", "qwen3vl", "qwen35", "qwen35moe", "gpt-oss", "gemma4"),
    *("granite", "granitehybrid", "lfm2", "minimax-m2", "mimo2", "nemotron_h"),
    *("granitemoe", "minicpm", "lfm2moe", "nemotron_h_moe"),
    *(
        "bailingmoe3",
        "clover_moe",
        "flint",
        "granite_swa",
        "graniteswitch",
        "k2-horizon",
        "lfm3",
        "maion-coder",
    ),
    *("minimax-01", "minimax-m3", "mistral-large4", "muse-glimmer", "muse-spark", "ricursive", "zaya1"),
    *("deepseek4", "deepseek41", "hunyuan_vl", "nanbeige", "qwen4exp", "sensenova_u1"),
)
# For these, it can output the last hidden state.
_WITH_LAST_STATE = (
    "gpt-oss",
    "gemma4",
    "qwen3next",
    "qwen35",
    "qwen35moe",
    "mimo2",
    "nemotron_h",
    "nemotron_h_moe",
)
# In these, the MTP layer has a plain KV cache of its own.
_WITH_MTP = ("qwen35", "qwen35moe", "qwen3next", "nemotron_h_moe", "glm4moe", "deepseek2", "mimo2")
_OTHER_VARIANTS = {"markov_w1.weight": "DSpark", "selector_hidden.weight": "DFlash 2"}
_DEFAULT_BLOCK = 16


def kind_of(header: Header) -> Kind | None:
    if header.architecture in ("eagle3", "dflash"):
        return "EAGLE-3" if header.architecture == "eagle3" else "DFlash"
    is_bare = _has_mtp(header) and not any(name.startswith("blk.0.") for name in header.matrices)
    return "assistant" if header.architecture == "gemma4-assistant" else "MTP" if is_bare else None


def _has_mtp(header: Header) -> bool:
    return f"blk.{_trunk_layers(header)}.nextn.eh_proj.weight" in header.matrices


def can_use_own(main: Header) -> bool:
    return _has_mtp(main) and main.architecture in _WITH_MTP


def inside(main: Header) -> Header:
    """Returns a header for the MTP head in a main model's file, as if the head were a model of one layer."""
    first, prefix = _trunk_layers(main), f"{main.architecture}."
    matrices = {name: one for name, one in main.matrices.items() if re.match(rf"blk\.{first}\.", name)}
    metadata = {key: value for key, value in main.metadata.items() if not key.startswith(f"{prefix}ssm.")}
    metadata |= {f"{prefix}block_count": 1, f"{prefix}full_attention_interval": 1}
    return replace(main, metadata=metadata, matrices=matrices, part="MTP")


def target_layers(head: Header) -> list[int]:
    """Returns the main model's layers whose inputs the head reads.

    The index one past the last layer stands for the main model's last hidden state.
    """
    return [layer for layer in head.array(f"{head.architecture}.target_layers") if isinstance(layer, int)]


def block_size(head: Header) -> int:
    return head.number("block_size") or _DEFAULT_BLOCK


def check_fit(main: Header, head: Header, kind: Kind) -> None:
    if cause := _misfit(main, head, kind):
        raise InputError(
            f"The {kind} head {head.path.name} cannot draft for {main.path.name}, because {cause}: "
            "choose another --draft, or none."
        )


def _misfit(main: Header, head: Header, kind: Kind) -> str | None:
    variant = next((name for tensor, name in _OTHER_VARIANTS.items() if tensor in head.matrices), None)
    if variant or "lilicorr.hidden_size" in head.metadata:
        return f"draftline cannot run {variant or 'LiliCorr'} heads"
    if kind == "assistant":
        return _assistant_misfit(main, head)
    width, layers = main.number("embedding_length"), target_layers(head)
    if (expected := head.number("target_hidden_size") or head.number("embedding_length")) != width:
        return f"it reads states of {expected:,} numbers, and that model's have {width:,}"
    if kind == "MTP":
        if head.architecture != main.architecture:
            return f"it is for {head.architecture}, not {main.architecture}"
        return None if main.architecture in _WITH_MTP else f"draftline cannot run MTP for {main.architecture}"
    if main.architecture not in _WITH_LAYER_INPUTS:
        return f"draftline cannot read the hidden states of {main.architecture} models"
    can_read_last_state = kind == "EAGLE-3" and main.architecture in _WITH_LAST_STATE
    last = _trunk_layers(main) if can_read_last_state else _trunk_layers(main) - 1
    if not layers or not all(0 <= layer <= last for layer in layers):
        return f"it reads the layers {layers}, and that model has only 0 to {last}"
    borrows = not {"token_embd.weight", "output.weight"} <= head.matrices.keys()
    if borrows and head.number("embedding_length") != width:
        return "it borrows that model's embeddings, which have another width"
    if kind == "DFlash" and not (block_size(head) > 1 and "tokenizer.ggml.mask_token_id" in head.metadata):
        return "it has no mask token, or no block to fill"
    return None


def _assistant_misfit(main: Header, head: Header) -> str | None:
    """An assistant reads the caches of the main model's last two layers. Other shapes abort llama.cpp."""
    if main.architecture != "gemma4":
        return f"it is for gemma4, not {main.architecture}"
    if (expected := head.number("embedding_length_out")) != (width := main.number("embedding_length")):
        return f"it reads states of {expected:,} numbers, and that model's have {width:,}"
    if _cache_shapes(head) != _cache_shapes(main):
        return "it expects a cache of another shape"
    return None


def _cache_shapes(header: Header) -> tuple[object, ...]:
    sizes = (header.number(f"attention.key_length{suffix}") for suffix in ("_swa", ""))
    slides = header.array(f"{header.architecture}.attention.sliding_window_pattern")
    return *sizes, [*slides][-2:], header.per_layer("attention.head_count_kv")[-2:]


def _trunk_layers(header: Header) -> int:
    return header.number("block_count") - header.number("nextn_predict_layers")
