"""Turn a model's name into a GGUF on disk."""
