"""Writes a Llama model's tokenizer as GGUF metadata: byte-level BPE, or SentencePiece."""

import re
from pathlib import Path
from typing import Any

import gguf
from gguf import TokenType

from draftline.errors import InputError, brief
from draftline.models.convert.config import read_json

# llama.cpp does not read a pre-tokenizer's rules from the file: it knows them by name. A wrong name gives
# wrong tokens and no error, so each is recognised by exactly the steps that it stands for.
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_PRE_TOKENIZERS = {
    ("words",): "gpt-2",
    ("digits", "words"): "smollm",
    (_WORDS + r"\p{N}{1,3}" + _REST, "bytes"): "llama-bpe",
    (_WORDS + r"\p{N}" + _REST, "bytes"): "qwen2",
}


def write_tokenizer(writer: gguf.GGUFWriter, folder: Path, size: int, name: str) -> None:
    """Write a vocabulary, padded to exactly `size` entries. `name` is what errors call the model."""
    full, options = (
        read_json(path) if path.exists() else {}
        for path in (folder / "tokenizer.json", folder / "tokenizer_config.json")
    )
    try:
        pre_tokenizer = _PRE_TOKENIZERS.get(_steps(full.get("pre_tokenizer")))
        if pre_tokenizer and full["model"]["type"] == "BPE":
            known = {token: (text, TokenType.NORMAL, 0.0) for text, token in full["model"]["vocab"].items()}
        elif (folder / "tokenizer.model").exists():
            pre_tokenizer, pieces = None, enumerate(gguf.SentencePieceVocab(folder).sentencepiece_tokens())
            known = {token: (text.decode(), kind, score) for token, (text, score, kind) in pieces}
        else:
            raise InputError(
                f"{name} has no tokenizer that draftline can convert (a tokenizer.model, or a tokenizer.json "
                "that splits text as GPT-2, SmolLM, Llama 3 or Qwen 2 do): use a GGUF of the model."
            )
        added = {int(token): entry for token, entry in options.get("added_tokens_decoder", {}).items()}
        added |= {entry["id"]: entry for entry in full.get("added_tokens", ())}
        known |= {token: _added(entry) for token, entry in added.items() if token < size}
        special = gguf.SpecialVocab(folder, load_merges=bool(pre_tokenizer), n_vocab=size)
    except (KeyError, TypeError, ValueError, AttributeError, OSError, RuntimeError) as error:
        raise InputError(f"The tokenizer of {name} is damaged ({brief(error)}): download it again.") from None
    if any(token not in range(size) for token in known):
        raise InputError(
            f"The tokenizer of {name} does not fit its {size:,} embeddings: download both again."
        )
    entries = [known.get(token, (f"[PAD{token}]", TokenType.UNUSED, -10000.0)) for token in range(size)]
    texts, kinds, scores = zip(*entries, strict=True)
    writer.add_tokenizer_model("gpt2" if pre_tokenizer else "llama")
    writer.add_tokenizer_pre(pre_tokenizer or "default")
    writer.add_token_list(texts)
    writer.add_token_types(kinds)
    if not pre_tokenizer:
        writer.add_token_scores(scores)
    if isinstance(prefix := options.get("add_prefix_space"), bool):
        writer.add_add_space_prefix(prefix)
    special.add_to_gguf(writer, quiet=True)


def _steps(rule: dict[str, Any] | None) -> tuple[str, ...]:
    match rule:
        case {"type": "Sequence", "pretokenizers": parts}:
            return tuple(step for part in parts for step in _steps(part))
        case {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False}:
            return ("bytes",)
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return ("words",)
        case {"type": "Digits", "individual_digits": True}:
            return ("digits",)
        case {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}:
            return (pattern,)
    return ("unknown",)


def _added(entry: dict[str, Any]) -> tuple[str, TokenType, float]:
    text = entry["content"]
    # Some tokenizers forget to flag their <|role|> markers as special.
    is_control = entry.get("special") or re.fullmatch(r"<\|.*\|>", text)
    return text, TokenType.CONTROL if is_control else TokenType.USER_DEFINED, -1000.0
