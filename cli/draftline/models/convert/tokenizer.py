"""Writes a model's tokenizer as GGUF metadata: byte-level BPE, or SentencePiece."""

import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import gguf
from gguf import TokenType

from draftline.errors import InputError, brief
from draftline.models.convert.config import Config, read_json

# llama.cpp does not read a pre-tokenizer's rules from the file: it knows them by name. A wrong name gives
# wrong tokens and no error, so each is recognised by exactly the steps that it stands for.
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_BEFORE, _UPPER, _LOWER = (
    r"[^\r\n\p{L}\p{N}]?",
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]",
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]",
)
_CASED_WORDS = f"{_BEFORE}{_UPPER}*{_LOWER}+|{_BEFORE}{_UPPER}+{_LOWER}*|"
_PRE_TOKENIZERS = {
    ("words",): "gpt-2",
    ("digits", "words"): "smollm",
    (_WORDS + r"\p{N}{1,3}" + _REST, "bytes"): "llama-bpe",
    (_WORDS + r"\p{N}" + _REST, "bytes"): "qwen2",
    (_CASED_WORDS + r"\p{N}" + _REST.replace(r"+[\r\n]*", r"+[\r\n/]*"), "bytes"): "tekken",
}


def write_tokenizer(writer: gguf.GGUFWriter, folder: Path, config: Config, name: str) -> None:
    """Write a vocabulary, padded to one entry for each embedding. `name` is what errors call the model."""
    size = config.vocab_size
    full, options = (
        read_json(path) if path.exists() else {}
        for path in (folder / "tokenizer.json", folder / "tokenizer_config.json")
    )
    try:
        pre_tokenizer = _PRE_TOKENIZERS.get(_steps(full.get("pre_tokenizer")))
        if pre_tokenizer and full["model"]["type"] == "BPE":
            known = {token: (text, TokenType.NORMAL, 0.0) for text, token in full["model"]["vocab"].items()}
            pre_tokenizer = _renamed(pre_tokenizer, config, full["model"]["vocab"])
            if other := set(_normalizers(full.get("normalizer"))) - {"NFC"}:
                raise InputError(
                    f"The tokenizer of {name} rewrites text with {min(other)}, which cannot be converted: "
                    "use a GGUF of the model."
                )
        elif (folder / "tokenizer.model").exists():
            pre_tokenizer, pieces = None, enumerate(gguf.SentencePieceVocab(folder).sentencepiece_tokens())
            known = {token: (text.decode(), kind, score) for token, (text, score, kind) in pieces}
        else:
            raise InputError(
                f"{name} has no tokenizer that draftline can convert (a tokenizer.model, or a tokenizer.json "
                "that splits text as GPT-2, SmolLM, Llama 3, Qwen 2 or Mistral Nemo do): "
                "use a GGUF of the model."
            )
        added = {int(token): entry for token, entry in options.get("added_tokens_decoder", {}).items()}
        added |= {entry["id"]: entry for entry in full.get("added_tokens", ())}
        known |= {token: _added(entry) for token, entry in added.items() if token < size}
        special = gguf.SpecialVocab(folder, load_merges=bool(pre_tokenizer), n_vocab=size)
        if config.architecture.has_extras:
            if "NFC" in _normalizers(full.get("normalizer")):
                writer.add_bool("tokenizer.ggml.normalizer.nfc", True)
            if isinstance(cleans := options.get("clean_up_tokenization_spaces"), bool):
                writer.add_bool("tokenizer.ggml.clean_spaces", cleans)
            if (template := folder / "chat_template.jinja").exists():  # It wins over the config's template.
                special.chat_template = template.read_text(encoding="utf-8")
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


def _renamed(pre_tokenizer: str, config: Config, vocabulary: Iterable[str]) -> str:
    renamed = config.architecture.pre_tokenizers.get(pre_tokenizer, pre_tokenizer)
    # Unlike GPT-2's, these rules split digits off, which only suits a vocabulary with no longer numbers.
    has_numbers = renamed == "refact" and any(re.search("[0-9]{2}", text) for text in vocabulary)
    return pre_tokenizer if has_numbers else renamed


def _normalizers(rule: dict[str, Any] | None) -> list[str]:
    if rule and rule["type"] == "Sequence":
        return [name for part in rule["normalizers"] for name in _normalizers(part)]
    return [rule["type"]] if rule else []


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
