"""Tiny GGUFs of llama.cpp's other architectures, with random weights: the tiny Llama, and what each adds."""

import zlib
from unittest.mock import patch

import gguf
import numpy as np

from tests.rigs import tiny
from tests.rigs.tiny import HEAD, HEADS, KV_HEADS, LAYERS, WIDTH

WINDOW = 16
RECURRENT = ("mamba", "lfm2", "qwen35")

_ATTENTION, _DENSE = ("attn_q", "attn_k", "attn_v", "attn_output"), ("ffn_gate", "ffn_up", "ffn_down")
_HEAD_NORMS = {"attn_q_norm.weight": (HEAD,), "attn_k_norm.weight": (HEAD,)}
_INNER, _STATE, _RANK = 2 * WIDTH, 16, 32


def _attention(head):
    shapes = {
        "q": (HEADS * head, WIDTH),
        "output": (WIDTH, HEADS * head),
        "q_norm": (head,),
        "k_norm": (head,),
    }
    shapes |= dict.fromkeys("kv", (KV_HEADS * head, WIDTH))
    return {f"attn_{name}.weight": shape for name, shape in shapes.items()}


# For each: its metadata, the tiny Llama's tensors that it lacks, and its own in each layer.
_DIFFERENCES = {
    "llama": ({}, (), [{}] * LAYERS),
    "qwen2": (
        {},
        (),
        [{"attn_q.bias": (WIDTH,), "attn_k.bias": (KV_HEADS * HEAD,), "attn_v.bias": (KV_HEADS * HEAD,)}]
        * LAYERS,
    ),
    "qwen3": ({}, (), [_HEAD_NORMS] * LAYERS),
    # A low cap, so that it bites.
    "gemma2": (
        {"attention.sliding_window": WINDOW, "attn_logit_softcapping": 2.0},
        ("output",),
        [{"post_attention_norm.weight": (WIDTH,), "post_ffw_norm.weight": (WIDTH,)}] * LAYERS,
    ),
    "gemma3": (
        {"attention.sliding_window": WINDOW, "attention.sliding_window_pattern": 2},
        (),
        [_HEAD_NORMS | {"post_attention_norm.weight": (WIDTH,), "post_ffw_norm.weight": (WIDTH,)}] * LAYERS,
    ),
    # A layer with a sliding window and narrow heads, then one without.
    "gemma4": (
        {"attention.sliding_window": WINDOW, "attention.sliding_window_pattern": [True, False]}
        | dict.fromkeys(("attention.key_length_swa", "attention.value_length_swa"), HEAD // 2)
        | {"rope.dimension_count_swa": HEAD // 2, "embedding_length_per_layer_input": 0},
        _ATTENTION,
        [
            _attention(head) | {"post_attention_norm.weight": (WIDTH,), "post_ffw_norm.weight": (WIDTH,)}
            for head in (HEAD // 2, HEAD)
        ],
    ),
    # A gated delta net, then a layer of attention.
    "qwen35": (
        {"ssm.conv_kernel": 4, "ssm.inner_size": 128, "ssm.state_size": 32, "ssm.time_step_rank": 4}
        | {"ssm.group_count": 2, "full_attention_interval": 2, "rope.dimension_sections": [11, 11, 10, 0]},
        (*_ATTENTION, "ffn_norm"),
        [
            {"post_attention_norm.weight": (WIDTH,), "attn_qkv.weight": (256, WIDTH)}
            | {
                "attn_gate.weight": (128, WIDTH),
                "ssm_conv1d.weight": (256, 4),
                "ssm_out.weight": (WIDTH, 128),
            }
            | {"ssm_dt.bias": (4,), "ssm_a": (4,), "ssm_norm.weight": (32,)}
            | {"ssm_beta.weight": (4, WIDTH), "ssm_alpha.weight": (4, WIDTH)},
            _attention(HEAD) | {"post_attention_norm.weight": (WIDTH,), "attn_q.weight": (2 * WIDTH, WIDTH)},
        ],
    ),
    "qwen3moe": (
        {"expert_count": 8, "expert_used_count": 2, "expert_feed_forward_length": 64},
        _DENSE,
        [
            _HEAD_NORMS
            | {"ffn_gate_inp.weight": (8, WIDTH), "ffn_down_exps.weight": (8, WIDTH, 64)}
            | {"ffn_gate_exps.weight": (8, 64, WIDTH), "ffn_up_exps.weight": (8, 64, WIDTH)}
        ]
        * LAYERS,
    ),
    "mamba": (
        {
            "ssm.conv_kernel": 4,
            "ssm.inner_size": _INNER,
            "ssm.state_size": _STATE,
            "ssm.time_step_rank": _RANK,
        },
        (*_ATTENTION, *_DENSE, "ffn_norm"),
        [
            {"ssm_in.weight": (2 * _INNER, WIDTH), "ssm_out.weight": (WIDTH, _INNER), "ssm_d": (_INNER,)}
            | {"ssm_conv1d.weight": (_INNER, 4), "ssm_conv1d.bias": (_INNER,), "ssm_a": (_INNER, _STATE)}
            | {
                "ssm_x.weight": (_RANK + 2 * _STATE, _INNER),
                "ssm_dt.weight": (_INNER, _RANK),
                "ssm_dt.bias": (_INNER,),
            }
        ]
        * LAYERS,
    ),
    # A convolution layer, then one of attention.
    "lfm2": (
        {"shortconv.l_cache": 3, "attention.head_count_kv": [0, KV_HEADS]},
        (*_ATTENTION, "output_norm"),
        [
            {
                "shortconv.conv.weight": (WIDTH, 3),
                "shortconv.in_proj.weight": (3 * WIDTH, WIDTH),
                "shortconv.out_proj.weight": (WIDTH, WIDTH),
            },
            _HEAD_NORMS
            | dict.fromkeys(("attn_q.weight", "attn_output.weight"), (HEADS * HEAD, WIDTH))
            | dict.fromkeys(("attn_k.weight", "attn_v.weight"), (KV_HEADS * HEAD, WIDTH)),
        ],
    ),
}
# Gemma 2 has no output matrix of its own, so with random weights it only repeats its last token.
NAMES = tuple(name for name in _DIFFERENCES if name != "gemma2")


def write(path, architecture, noise=0.0, changed=None, kind="Q8_0"):
    metadata, without, layers = _DIFFERENCES[architecture]
    tensors = {f"blk.{at}.{name}": shape for at, layer in enumerate(layers) for name, shape in layer.items()}
    tensors |= {"token_embd_norm.weight": (WIDTH,)} if architecture == "lfm2" else {}
    tensors |= {"rope_freqs.weight": (HEAD // 2,)} if architecture == "gemma4" else {}

    def edit(writer):
        for key, value in (metadata | (changed or {})).items():
            add = {list: writer.add_array, float: writer.add_float32, int: writer.add_uint32}
            add.get(type(value), writer.add_string)(f"{architecture}.{key}", value)
        for name, shape in tensors.items():
            as_floats = (
                len(shape) == 1 or shape[-1] % 32 or "gate_inp" in name
            )  # As llama.cpp's quantizer has it.
            own = gguf.GGMLQuantizationType["F32" if as_floats else kind]
            writer.add_tensor(name, gguf.quantize(_values(name, shape), own), raw_dtype=own)

    return tiny.write_gguf(
        path, noise=noise, architecture=architecture, edit=edit, without=without, kind=kind
    )


def write_deep(path, architecture, layers):
    """A Llama or a dense Qwen with more than the usual two layers."""
    metadata, without, (layer, *_) = _DIFFERENCES[architecture]
    deeper = {architecture: (metadata, without, [layer] * layers)}
    with patch.object(tiny, "LAYERS", layers), patch.dict(_DIFFERENCES, deeper):
        return write(path, architecture)


def _values(name, shape):
    values = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32)
    if name.endswith("ssm_a"):  # A slow decay, so that a wrong state would still show many tokens later.
        return -np.exp(values) / 20
    return 1 + values / 10 if "norm" in name or "rope" in name else values / np.float32(np.sqrt(shape[-1]))
