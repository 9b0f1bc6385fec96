"""A tiny seeded checkpoint of each architecture that can be converted, as Transformers would save it."""

import hashlib
import zlib

import gguf
import numpy as np

from tests.rigs import tiny

TOKENS = list(b"The order of a head's rows matters, and nothing but the logits shows it.")
WIDTH, HIDDEN, HEADS, KV_HEADS, LAYERS, EXPERTS = 128, 96, 4, 2, 4, 4
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
_GRANITE = {
    "attention_multiplier": 0.1,
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.5,
    "logits_scaling": 2.0,
}
_MIXTURE = {"num_local_experts": EXPERTS, "num_experts_per_tok": 2, "tie_word_embeddings": True}

CASES = {
    "llama": ("Llama", {}),
    "mistral": ("Mistral", {"head_dim": 64, "sliding_window": None}),
    "qwen2": ("Qwen2", {"sliding_window": 16, "use_sliding_window": False, "tie_word_embeddings": True}),
    "qwen2-yarn": ("Qwen2", {"rope_scaling": _YARN}),
    "qwen3": ("Qwen3", {"head_dim": 64}),
    "smollm3": ("SmolLM3", {"tie_word_embeddings": True, "pad_token_id": 0}),
    "granite": ("Granite", _GRANITE),
    "granite-biases": ("Granite", _GRANITE | {"attention_bias": True, "mlp_bias": True}),
    "granite-moe": ("GraniteMoe", _GRANITE | _MIXTURE),
    "granite-moe-biases": ("GraniteMoe", _GRANITE | _MIXTURE | {"attention_bias": True}),
}


def write(folder, case, edit=None, **changes):
    """`changes` go into the config alone, and `edit` may change the dict of tensors."""
    family, config = CASES[case]
    tensors = {name: _values(name, shape) for name, shape in _shapes(family, config).items()}
    if edit:
        edit(tensors)
    shared = {
        "architectures": [f"{family}ForCausalLM"],
        "model_type": family.lower(),
        "hidden_size": WIDTH,
        "intermediate_size": HIDDEN,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "max_position_embeddings": 256,
        "rope_theta": 500.0,
    }
    return tiny.write_folder(folder, tensors, **shared | config | changes)


def described(path):
    """Returns a GGUF's architecture, that architecture's metadata, and one digest of all its tensors."""
    reader, digest = gguf.GGUFReader(path), hashlib.sha256()
    for tensor in sorted(reader.tensors, key=lambda tensor: tensor.name):
        digest.update(f"{tensor.name} {tensor.tensor_type.name} {tensor.shape.tolist()}".encode())
        digest.update(tensor.data.tobytes())
    prefix = reader.fields["general.architecture"].contents() + "."
    metadata = {key: field.contents() for key, field in reader.fields.items() if key.startswith(prefix)}
    return {"metadata": metadata, "tensors": digest.hexdigest()}


def _values(name, shape):
    # Unlike NumPy's newer generators, this one promises the same numbers in every release.
    values = np.random.RandomState(zlib.crc32(name.encode())).standard_normal(shape)
    values = 1 + values / 4 if "norm" in name else values / (2 if len(shape) == 1 else np.sqrt(shape[-1]))
    return values.astype(np.float32)


def _shapes(family, config):
    head = config.get("head_dim", WIDTH // HEADS)
    layer = {
        "input_layernorm": (WIDTH,),
        "post_attention_layernorm": (WIDTH,),
        "self_attn.q_proj": (HEADS * head, WIDTH),
        "self_attn.k_proj": (KV_HEADS * head, WIDTH),
        "self_attn.v_proj": (KV_HEADS * head, WIDTH),
        "self_attn.o_proj": (WIDTH, HEADS * head),
    }
    if family == "Qwen3":
        layer |= {"self_attn.q_norm": (head,), "self_attn.k_norm": (head,)}
    if family == "GraniteMoe":
        layer["block_sparse_moe.router.layer"] = (EXPERTS, WIDTH)
        layer["block_sparse_moe.input_linear"] = (EXPERTS, 2 * HIDDEN, WIDTH)
        layer["block_sparse_moe.output_linear"] = (EXPERTS, WIDTH, HIDDEN)
    else:
        layer |= {"mlp.gate_proj": (HIDDEN, WIDTH), "mlp.up_proj": (HIDDEN, WIDTH)}
        layer["mlp.down_proj"] = (WIDTH, HIDDEN)
    biased = ["q", "k", "v"] * (family == "Qwen2") + ["q", "k", "v", "o"] * ("attention_bias" in config)
    biased += ["gate", "up", "down"] * ("mlp_bias" in config)
    shapes = {"model.embed_tokens.weight": (tiny.VOCAB, WIDTH), "model.norm.weight": (WIDTH,)}
    if not config.get("tie_word_embeddings"):
        shapes["lm_head.weight"] = (tiny.VOCAB, WIDTH)
    for at in range(LAYERS):
        for part, shape in layer.items():
            shapes[f"model.layers.{at}.{part}.weight"] = shape
            if part.endswith(tuple(f".{one}_proj" for one in biased)):
                shapes[f"model.layers.{at}.{part}.bias"] = shape[:1]
    return shapes
