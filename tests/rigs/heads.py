"""Tiny trained heads with random weights, and main models for them. Everything is in F32."""

import zlib

import numpy as np

from tests.rigs import tiny
from tests.rigs.tiny import HEAD, HEADS, HIDDEN, KV_HEADS, VOCAB, WIDTH

KINDS = ("MTP inside", "MTP", "EAGLE-3", "DFlash", "assistant")
BLOCK = 6
_FIRST_SCORED = 32

_QWEN = {"ssm.conv_kernel": 4, "ssm.inner_size": 128, "ssm.state_size": 32, "ssm.time_step_rank": 4}
_QWEN |= {"ssm.group_count": 2, "full_attention_interval": 2, "rope.dimension_sections": [11, 11, 10, 0]}
_ENDS = {"token_embd": (VOCAB, WIDTH), "output_norm": (WIDTH,), "output": (VOCAB, WIDTH)}
_DENSE = {
    "attn_norm": (WIDTH,),
    "ffn_gate": (HIDDEN, WIDTH),
    "ffn_up": (HIDDEN, WIDTH),
    "ffn_down": (WIDTH, HIDDEN),
}
_NORMS = {"attn_q_norm": (HEAD,), "attn_k_norm": (HEAD,)}


def _attention(reads=WIDTH, queries=HEADS * HEAD):
    shapes = dict.fromkeys(("attn_k", "attn_v"), (KV_HEADS * HEAD, reads))
    return shapes | {"attn_q": (queries, reads), "attn_output": (WIDTH, HEADS * HEAD)}


def _layer(at, *parts):
    return {f"blk.{at}.{name}": shape for part in parts for name, shape in part.items()}


_POST = {"post_attention_norm": (WIDTH,)}
_GATED = _attention(queries=2 * HEADS * HEAD) | _NORMS | _DENSE | _POST
_DELTA = {
    "attn_qkv": (256, WIDTH),
    "attn_gate": (128, WIDTH),
    "ssm_conv1d": (256, 4),
    "ssm_out": (WIDTH, 128),
}
_DELTA |= {
    "ssm_dt.bias": (4,),
    "ssm_a": (4,),
    "ssm_norm": (32,),
    "ssm_beta": (4, WIDTH),
    "ssm_alpha": (4, WIDTH),
}
_TRUNK = _layer(0, _DELTA, _DENSE, _POST) | _layer(1, _GATED)
_MTP = _layer(
    2, _GATED, {"nextn.eh_proj": (WIDTH, 2 * WIDTH), "nextn.enorm": (WIDTH,), "nextn.hnorm": (WIDTH,)}
)
_WITH_MTP = _QWEN | {"block_count": 3, "nextn_predict_layers": 1}
_FFN_NORM = {"ffn_norm": (WIDTH,)}

# Gemma 4 has a layer with a sliding window and narrow heads, then one without.
_GEMMA = {"attention.sliding_window": 16, "attention.sliding_window_pattern": [True, False]}
_GEMMA |= dict.fromkeys(
    ("attention.key_length_swa", "attention.value_length_swa", "rope.dimension_count_swa"), HEAD // 2
)
_GEMMA |= dict.fromkeys(("attention.key_length", "attention.value_length"), HEAD)
_GEMMA |= {"block_count": 2, "embedding_length_per_layer_input": 0}
_NARROW = WIDTH // 2


def _gemma_layers(width, *, with_cache):
    tensors = {"rope_freqs": (HEAD // 2,), "token_embd": (VOCAB, width), "output_norm": (width,)}
    for at, head in enumerate((HEAD // 2, HEAD)):
        own = dict.fromkeys(("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm"), (width,))
        own |= {"attn_q": (HEADS * head, width), "attn_output": (width, HEADS * head), "attn_q_norm": (head,)}
        own |= {"ffn_gate": (HIDDEN, width), "ffn_up": (HIDDEN, width), "ffn_down": (width, HIDDEN)}
        cache = dict.fromkeys(("attn_k", "attn_v"), (KV_HEADS * head, width)) | {"attn_k_norm": (head,)}
        tensors |= _layer(at, own, cache if with_cache else {"layer_output_scale": (1,)})
    return tensors


# For each: its architecture, its metadata and its tensors.
_FILES = {
    "llama": (
        "llama",
        {"block_count": 3},
        _ENDS
        | {
            name: shape
            for at in range(3)
            for name, shape in _layer(at, _attention(), _DENSE, _FFN_NORM).items()
        },
    ),
    "qwen35": ("qwen35", _QWEN | {"block_count": 2}, _ENDS | _TRUNK),
    "MTP inside": ("qwen35", _WITH_MTP, _ENDS | _TRUNK | _MTP),
    "MTP": ("qwen35", _WITH_MTP, _ENDS | _MTP),
    "gemma4": ("gemma4", _GEMMA, _gemma_layers(WIDTH, with_cache=True) | _ENDS),
    "assistant": (
        "gemma4-assistant",
        _GEMMA
        | {"embedding_length": _NARROW, "embedding_length_out": WIDTH, "nextn_predict_layers": 2}
        | {"attention.shared_kv_layers": 2},
        _gemma_layers(_NARROW, with_cache=False)
        | {"nextn.pre_projection": (_NARROW, 2 * WIDTH), "nextn.post_projection": (WIDTH, _NARROW)},
    ),
    # It borrows the embeddings, and scores only some tokens.
    "EAGLE-3": (
        "eagle3",
        {"block_count": 1, "target_layers": [0, 1, 2], "target_hidden_size": WIDTH},
        {"fc": (WIDTH, 3 * WIDTH), "output_norm": (WIDTH,), "output": (256 - _FIRST_SCORED, WIDTH)}
        | _layer(0, _attention(2 * WIDTH), _DENSE, _FFN_NORM, {"attn_norm_2": (WIDTH,)}),
    ),
    "DFlash": (
        "dflash",
        {"block_count": 1, "target_layers": [1, 2], "block_size": BLOCK},
        {"fc": (WIDTH, 2 * WIDTH), "enc.output_norm": (WIDTH,), "output_norm": (WIDTH,)}
        | _layer(0, _attention(), _NORMS, _DENSE, _FFN_NORM),
    ),
}


def pair(folder, kind, *, rigged=False):
    """The main model's file and the head's, which may be the same."""
    main = write(
        folder / "main.gguf",
        {"MTP inside": kind, "MTP": "qwen35", "assistant": "gemma4"}.get(kind, "llama"),
        rigged=rigged,
    )
    return main, main if kind == "MTP inside" else write(folder / "head.gguf", kind, rigged=rigged)


def write(path, kind, *, rigged=False, changed=None):
    """In a `rigged` model the layers add little, so a head that passes its token's embedding on is often
    right.
    """
    architecture, metadata, tensors = _FILES[kind]

    def edit(writer):
        for key, value in (metadata | (changed or {})).items():
            (writer.add_array if isinstance(value, list) else writer.add_uint32)(
                f"{architecture}.{key}", value
            )
        if kind == "DFlash":
            writer.add_mask_token_id(256)
        if kind == "EAGLE-3":
            writer.add_tensor("d2t", np.arange(_FIRST_SCORED, 256, dtype=np.int64))
        for name, shape in tensors.items():
            writer.add_tensor(
                name if name.endswith(("bias", "ssm_a")) else f"{name}.weight", _values(name, shape, rigged)
            )

    every = {name.split(".")[-2] for name, _, _ in tiny.weights()}
    return tiny.write_gguf(path, architecture=architecture, edit=edit, without=every)


def _values(name, shape, rigged):
    values = np.random.default_rng(zlib.crc32(name.encode())).standard_normal(shape, np.float32)
    if name.endswith("ssm_a"):
        return -np.exp(values) / 20
    if "norm" in name or name.endswith(("rope_freqs", "scale")):
        return 1 + values / 10
    if name == "output" or shape == (VOCAB, _NARROW):  # An assistant's embeddings are only its output matrix.
        values[tiny.BOS :] = 0
        if not rigged:  # Three tokens stand out, so that a random head is sometimes right by chance.
            first = ord("a") - _FIRST_SCORED * (len(values) < VOCAB)
            values[[at for at in range(len(values)) if not first <= at < first + 3]] /= 20
        return values / 5
    if rigged and name.endswith("eh_proj"):
        return np.eye(*shape, dtype=np.float32)
    is_damped = rigged and name.endswith(("attn_output", "ffn_down", "ssm_out"))
    return (
        values if name == "token_embd" else values / np.float32(np.sqrt(shape[-1]) * (12 if is_damped else 1))
    )
