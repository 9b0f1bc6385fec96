"""Gives the shape of a KV cache, which both the backend and the memory estimates go by."""

from typing import NamedTuple

from draftline.decoding.model import MAX_WIDTH

CELL_PADDING = 256
"""llama.cpp rounds a cache up to a multiple of this."""

WINDOW_SLACK = 32
"""Positions that a slot keeps before its sliding window, so that it can always go back that far."""

USUAL_COPIES = 3
"""The copies of a recurrent state that a text keeps in main memory, even if there is none to spare."""

# On a CPU, smaller chunks of a prompt are read as fast, and take less memory.
_CPU_CHUNK, _GPU_CHUNK = 128, 512


class Layout(NamedTuple):
    cells: int = 0
    """The cache's size in cells. It counts only if it is larger than the context size."""
    key_type: str = "f16"
    value_type: str = "f16"
    windows: int = 0
    """If not 0, the cache of a sliding-window layer holds only this many windows plus one pass."""
    slots: int = 0
    """If not 0, the most texts that share those windows. Otherwise there may be one for each window."""
    sequences: int = 1
    """How many texts a recurrent model has states for in the context."""
    snapshots: int = 0
    """How many tokens a recurrent model can roll back without a copy of its state."""
    spare_bytes: int = 0
    """The main memory in which a recurrent model may keep other conversations, and more copies."""


def chunk_size(*, on_gpu: bool) -> int:
    return _GPU_CHUNK if on_gpu else _CPU_CHUNK


def widest_pass(*, on_gpu: bool) -> int:
    return max(chunk_size(on_gpu=on_gpu), MAX_WIDTH)


def padded(cells: int) -> int:
    return -(-cells // CELL_PADDING) * CELL_PADDING


def window_cells(window: int, windows: int, *, on_gpu: bool) -> int:
    """Returns the cells of a sliding window's cache, by llama.cpp's rule with `windows` as `n_seq_max`."""
    return padded(window * windows + widest_pass(on_gpu=on_gpu))
