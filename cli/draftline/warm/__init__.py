"""Keeps models loaded between commands, in a background process that `run` and `chat` are clients of."""
