"""Tiny Llama models with random weights, as GGUF and as safetensors. Token i is byte i."""

import json

import gguf
import numpy as np

from draftline.backend.kernels import reference

WIDTH, HIDDEN, HEADS, KV_HEADS, LAYERS = 256, 512, 4, 2, 2
HEAD = WIDTH // HEADS
CONTROL = ["<|bos|>", "<|im_start|>", "<|im_end|>"]
BOS, IM_START, IM_END = 257, 258, 259
VOCAB = 260
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
MERGE = "~ ~"  # llama.cpp refuses a BPE vocabulary with no merge.

_PARTS = {
    "attn_norm": ("input_layernorm", (WIDTH,)),
    "attn_q": ("self_attn.q_proj", (WIDTH, WIDTH)),
    "attn_k": ("self_attn.k_proj", (KV_HEADS * HEAD, WIDTH)),
    "attn_v": ("self_attn.v_proj", (KV_HEADS * HEAD, WIDTH)),
    "attn_output": ("self_attn.o_proj", (WIDTH, WIDTH)),
    "ffn_norm": ("post_attention_layernorm", (WIDTH,)),
    "ffn_gate": ("mlp.gate_proj", (HIDDEN, WIDTH)),
    "ffn_up": ("mlp.up_proj", (HIDDEN, WIDTH)),
    "ffn_down": ("mlp.down_proj", (WIDTH, HIDDEN)),
}


def tokens():
    """Byte-level BPE spells a byte as itself where that is visible, and from U+0100 on where it is not."""
    unseen = iter(range(256, 512))
    visible = [chr(byte).isprintable() and byte != 32 for byte in range(256)]
    return [chr(byte if visible[byte] else next(unseen)) for byte in range(256)] + ["~~", *CONTROL]


def weights(noise=0.0, vocab=VOCAB):
    """(GGUF name, Hugging Face name, values). With a little noise, a draft that is often right."""
    shapes = [
        ("token_embd", "model.embed_tokens", (vocab, WIDTH)),
        ("output_norm", "model.norm", (WIDTH,)),
        ("output", "lm_head", (vocab, WIDTH)),
    ]
    for layer in range(LAYERS):
        shapes += [(f"blk.{layer}.{a}", f"model.layers.{layer}.{b}", s) for a, (b, s) in _PARTS.items()]
    for index, (ours, theirs, shape) in enumerate(shapes):
        values = np.random.default_rng(index).standard_normal(shape)
        if noise:
            values += noise * np.random.default_rng(1000 + index).standard_normal(shape)
        values = 1 + values / 10 if len(shape) == 1 else 1.5 * values / np.sqrt(shape[1])
        if ours == "output":
            values *= 2
            values[BOS:] = 0  # Never likely, so a reply runs to its limit.
        yield f"{ours}.weight", f"{theirs}.weight", values.astype(np.float32)


def write_gguf(
    path,
    *,
    noise=0.0,
    kind="Q8_0",
    vocabulary=None,
    template=TEMPLATE,
    split=0,
    edit=None,
    without=(),
    architecture="llama",
):
    vocabulary = vocabulary or tokens()
    writer = gguf.GGUFWriter(path, architecture, split_max_tensors=split)
    writer.add_block_count(LAYERS)
    writer.add_context_length(2048)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(HIDDEN)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(KV_HEADS)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(vocabulary)
    writer.add_token_types([_kind(token) for token in vocabulary])
    writer.add_token_merges([MERGE])
    writer.add_bos_token_id(BOS)
    writer.add_eos_token_id(IM_END)
    writer.add_add_bos_token(True)
    if template:
        writer.add_chat_template(template)
    if edit:
        edit(writer)
    for name, _, values in weights(noise, len(vocabulary)):
        if name.split(".")[-2] in without:
            continue
        stored = gguf.GGMLQuantizationType[kind if values.ndim > 1 else "F32"]
        writer.add_tensor(name, quantize(values, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def quantize(values, kind):
    """The `gguf` package cannot write every format. NVFP4 keeps only the signs, and the others are random."""
    if kind.name.startswith(("IQ1", "IQ2", "IQ3")):
        return reference.random_weights(np.random.default_rng(0), kind, *values.shape, scale=0.001)
    if kind.name != "NVFP4":
        return gguf.quantize(values, kind)
    # Four scales of 1, and then runs of 16 weights of 1 or -1: the low nibbles, and then the high ones.
    codes = np.where(values < 0, 10, 2).astype(np.uint8).reshape(-1, 4, 2, 8)
    nibbles = (codes[:, :, 0] | codes[:, :, 1] << 4).reshape(-1, 32)
    return np.hstack([np.full((len(nibbles), 4), 0x38, np.uint8), nibbles]).reshape(len(values), -1)


def _kind(token):
    if token.startswith("[PAD"):
        return gguf.TokenType.UNUSED
    return gguf.TokenType.CONTROL if token.startswith("<|") else gguf.TokenType.NORMAL


def write_folder(folder, tensors=None, *, dtype="BF16", shards=1, **config):
    """A model as Transformers saves it."""
    folder.mkdir(parents=True, exist_ok=True)
    tensors = tensors or {name: values for _, name, values in weights()}
    for shard in range(shards):
        name = "model.safetensors" if shards == 1 else f"model-{shard + 1:05}-of-{shards:05}.safetensors"
        write_safetensors(folder / name, dict(list(tensors.items())[shard::shards]), dtype)
    files = {
        "config.json": {
            "architectures": ["LlamaForCausalLM"],
            "hidden_size": WIDTH,
            "intermediate_size": HIDDEN,
            "num_hidden_layers": LAYERS,
            "num_attention_heads": HEADS,
            "num_key_value_heads": KV_HEADS,
            "vocab_size": VOCAB,
            "rms_norm_eps": 1e-5,
        }
        | config,
        "tokenizer.json": {
            "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "use_regex": True},
            "model": {
                "type": "BPE",
                "vocab": {t: i for i, t in enumerate(tokens()[:BOS])},
                "merges": [MERGE],
            },
            "added_tokens": [{"id": BOS + i, "content": t, "special": True} for i, t in enumerate(CONTROL)],
        },
        "tokenizer_config.json": {
            "bos_token": CONTROL[0],
            "eos_token": CONTROL[2],
            "chat_template": TEMPLATE,
        },
    }
    for name, content in files.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def write_safetensors(path, tensors, dtype):
    index, data = {"__metadata__": {"format": "pt"}}, b""
    for name, values in tensors.items():
        stored = {
            "F32": values,
            "F16": values.astype("<f2"),
            "BF16": (values.view("<u4") >> 16).astype("<u2"),
        }
        raw = stored[dtype].tobytes()
        index[name] = {
            "dtype": dtype,
            "shape": values.shape,
            "data_offsets": [len(data), len(data) + len(raw)],
        }
        data += raw
    header = json.dumps(index).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header + data)
