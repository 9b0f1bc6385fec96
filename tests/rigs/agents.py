"""Tiny models of each kind of cache, with the real chat templates that agents meet."""

from tests.rigs import architectures, tiny

MODELS = [
    ("llama", "HuggingFaceTB-SmolLM3-3B"),
    ("qwen35", "Qwen3.5-4B"),
    ("gemma4", "google-gemma-4-31B-it"),
    ("gemma3", "openai-gpt-oss-120b"),
]
_ENDS = {"google-gemma-4-31B-it": "<turn|>", "openai-gpt-oss-120b": "<|end|>"}


def options_for(llama_source, folder, architecture, template):
    # The tiny vocabulary has only one token that ends a message.
    source = (llama_source / f"models/templates/{template}.jinja").read_text()
    (file := folder / "t.jinja").write_text(source.replace(_ENDS.get(template, "<|im_end|>"), "<|im_end|>"))
    changed = {"attention.sliding_window": 128} if "gemma" in architecture else {}
    path = architectures.write(folder / "m.gguf", architecture, changed=changed)
    options = {"model": path, "chat_template": file, "ctx_size": 16384, "threads": 1, "prompt_cache": False}
    return options | {
        "temperature": 0,
        "max_tokens": 40,
        "strategy": "off",
        "logit_bias": {tiny.IM_END: False},
    }
