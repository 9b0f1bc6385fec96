"""Converts a BERT model that sentence-transformers has made into an embedding model."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import gguf
from pydantic import BaseModel, Field, PositiveFloat, PositiveInt, ValidationError

from draftline.errors import InputError, brief
from draftline.models.convert.config import read_json
from draftline.models.convert.tensors import Slot
from draftline.text.files import read_text

POOLING_FILE = "1_Pooling/config.json"
_POOLINGS = {
    "pooling_mode_mean_tokens": gguf.PoolingType.MEAN,
    "pooling_mode_cls_token": gguf.PoolingType.CLS,
}


class Bert(BaseModel):
    hidden_size: PositiveInt = Field(le=2**20)
    intermediate_size: PositiveInt = Field(le=2**22)
    num_hidden_layers: PositiveInt = Field(le=512)
    num_attention_heads: PositiveInt = Field(le=2**12)
    vocab_size: PositiveInt = Field(le=2**22)
    max_position_embeddings: PositiveInt = Field(512, le=2**20)
    type_vocab_size: PositiveInt = Field(2, le=2**10)
    layer_norm_eps: PositiveFloat = 1e-12
    hidden_act: Literal["gelu"] = "gelu"
    position_embedding_type: Literal["absolute"] = "absolute"

    def slots(self) -> Iterator[Slot]:
        width, hidden = self.hidden_size, self.intermediate_size
        for source, target, rows in (
            ("word", "token_embd", self.vocab_size),
            ("position", "position_embd", self.max_position_embeddings),
            ("token_type", "token_types", self.type_vocab_size),
        ):
            yield Slot(f"embeddings.{source}_embeddings.weight", f"{target}.weight", (rows, width))
        of_layer = [
            *(
                (f"attention.self.{name}", f"attn_{name[0]}", (width, width))
                for name in ("query", "key", "value")
            ),
            ("attention.output.dense", "attn_output", (width, width)),
            ("attention.output.LayerNorm", "attn_output_norm", (width,)),
            ("intermediate.dense", "ffn_up", (hidden, width)),
            ("output.dense", "ffn_down", (width, hidden)),
            ("output.LayerNorm", "layer_output_norm", (width,)),
        ]
        with_biases: list[tuple[str, str, tuple[int, ...]]] = [
            ("embeddings.LayerNorm", "token_embd_norm", (width,))
        ]
        for at in range(self.num_hidden_layers):
            with_biases += [(f"encoder.layer.{at}.{a}", f"blk.{at}.{b}", shape) for a, b, shape in of_layer]
        for source, target, shape in with_biases:
            yield Slot(f"{source}.weight", f"{target}.weight", shape)
            yield Slot(f"{source}.bias", f"{target}.bias", shape[:1])


def is_embedding_model(folder: Path) -> bool:
    return read_json(folder / "config.json").get("model_type") == "bert" and (folder / POOLING_FILE).exists()


def described(folder: Path, name: str) -> tuple[Bert, gguf.GGUFWriter]:
    """Returns a writer that has everything but the weights. Raises if the model cannot be converted."""
    writer = gguf.GGUFWriter(None, "bert")
    try:
        config = Bert.model_validate(read_json(folder / "config.json"))
        (mode,) = (key for key, is_on in read_json(folder / POOLING_FILE).items() if "mode" in key and is_on)
        writer.add_pooling_type(_POOLINGS[mode])
        _write_tokenizer(writer, read_json(folder / "tokenizer.json"), config.vocab_size)
    except (ValueError, LookupError, TypeError) as error:
        cause = (
            ".".join(map(str, error.errors()[0]["loc"]))
            if isinstance(error, ValidationError)
            else brief(error)
        )
        raise InputError(f"{name} is a BERT that cannot be converted ({cause}): use a GGUF of it.") from None
    if (modules := folder / "modules.json").exists() and ".Dense" in read_text(
        modules, "model's file", 2**20
    ):
        raise InputError(
            f"{name} has a layer after its pooling, which cannot be converted: use a GGUF of it."
        )
    writer.add_name(Path(name).name)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_layer_norm_eps(config.layer_norm_eps)
    writer.add_token_type_count(config.type_vocab_size)
    writer.add_causal_attention(False)
    return config, writer


def _write_tokenizer(writer: gguf.GGUFWriter, full: dict[str, Any], size: int) -> None:
    """WordPiece marks the pieces that go on with a word, and llama.cpp those that start one."""
    if full["model"]["type"] != "WordPiece" or not full["normalizer"]["lowercase"]:
        raise ValueError("its tokenizer is not a lower-case WordPiece")
    ids, special = full["model"]["vocab"], {entry["content"] for entry in full["added_tokens"]}
    known = {token: text for text, token in ids.items()}
    texts = [known.get(token, f"[PAD{token}]") for token in range(size)]
    writer.add_tokenizer_model("bert")
    writer.add_token_list(
        [one if one in special else one[2:] if one[:2] == "##" else f"▁{one}" for one in texts]
    )
    writer.add_token_types(
        [gguf.TokenType.CONTROL if one in special else gguf.TokenType.NORMAL for one in texts]
    )
    writer.add_bos_token_id(ids["[CLS]"])
    writer.add_sep_token_id(ids["[SEP]"])
    writer.add_unk_token_id(ids["[UNK]"])
    writer.add_pad_token_id(ids["[PAD]"])
    writer.add_mask_token_id(ids["[MASK]"])
