"""Check a LoRA adapter by its header, so that a wrong one is explained before any weights are fetched."""

from pathlib import Path

from draftline.errors import InputError
from draftline.models.header import Header, read_header


def check_adapter(path: Path, model: Header) -> None:
    if path.is_dir() or path.suffix.lower() == ".safetensors":
        raise InputError(
            f"--lora takes a GGUF, unlike {path}: convert it with llama.cpp's convert_lora_to_gguf.py."
        )
    adapter = read_header(path)
    if adapter.text("general.type") != "adapter" or adapter.text("adapter.type") != "lora":
        raise InputError(f"{path} is not a LoRA adapter: give --lora one, and give a model with --model.")
    if adapter.architecture != model.architecture:
        raise InputError(
            f"{path} is an adapter for {adapter.architecture}, and {model.path.name} is "
            f"{model.architecture}: give --lora one made for this model."
        )
    if adapter.array("adapter.alora.invocation_tokens"):
        raise InputError(
            f"{path} is an activated LoRA, which holds for only a part of the text: give --lora a plain one."
        )
