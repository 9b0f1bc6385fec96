"""Convert safetensors to GGUF, without torch."""
