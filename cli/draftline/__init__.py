"""Speculative decoding for local models. Everything outside `__all__` is private."""

import gc
import sys
from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING

from draftline.engine.reply import Piece, Reply
from draftline.errors import DraftlineError, InputError, RunError
from draftline.reporting import Reporter

if TYPE_CHECKING:
    from draftline.engine.engine import AsyncStream, Engine, Handle, Stream, pull

__version__ = "0.2.0"

__all__ = [
    "AsyncStream",
    "DraftlineError",
    "Engine",
    "Handle",
    "InputError",
    "Piece",
    "Reply",
    "Reporter",
    "RunError",
    "Stream",
    "pull",
]


def refuse_windows() -> None:
    """Raises on Windows. Call it before importing any module that only POSIX systems have."""
    if sys.platform == "win32":
        raise RunError("draftline does not run on Windows itself: install it inside WSL (`wsl --install`).")


def hasten_imports() -> None:
    """Only for draftline's own processes, as it affects everything in them."""
    # Starting makes many objects and frees few, so frequent collections would only delay the first token.
    gc.set_threshold(50_000)
    # llama-cpp-python's own high-level API, which we never use, takes a tenth of a second to import.
    sys.modules.setdefault("llama_cpp.llama", ModuleType("llama_cpp.llama"))


def __getattr__(name: str) -> object:
    # The engine loads NumPy and llama.cpp's native libraries, which `--help` must not wait for.
    if name in __all__:
        refuse_windows()
        return getattr(import_module("draftline.engine.engine"), name)
    raise AttributeError(f"module 'draftline' has no attribute {name!r}")
