"""Speculative decoding for local models. Everything outside `__all__` is private."""

from importlib import import_module
from typing import TYPE_CHECKING

from draftline.errors import DraftlineError, InputError, RunError
from draftline.platforms import refuse_windows
from draftline.reply import Reply
from draftline.reporting import Reporter

if TYPE_CHECKING:
    from draftline.engine import AsyncStream, Engine, Piece, Stream, pull

__all__ = [
    "AsyncStream",
    "DraftlineError",
    "Engine",
    "InputError",
    "Piece",
    "Reply",
    "Reporter",
    "RunError",
    "Stream",
    "pull",
]


def __getattr__(name: str) -> object:
    # The engine loads NumPy and llama.cpp's native libraries, which `--help` must not wait for.
    if name in __all__:
        refuse_windows()
        return getattr(import_module("draftline.engine"), name)
    raise AttributeError(f"module 'draftline' has no attribute {name!r}")
