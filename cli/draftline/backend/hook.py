"""What the backend needs of draftline's kernels. `kernels/native.py` implements all three."""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray


class Streaming(NamedTuple):
    """For a model that does not fit in memory."""

    resident: float
    """The share of its matrices that stays there."""
    ahead: int
    """The bytes of the others that are read before their turn."""


class Workspace(Protocol):
    """For one context."""

    hook: ctypes.c_void_p
    """llama.cpp's `cb_eval`, whose argument is `pointer`."""
    pointer: int

    @property
    def node_left(self) -> str: ...

    def begin_pass(self, tokens: int, positions: object, owners: object) -> None:
        """Two C arrays give each token's position, and the slot that it belongs to."""

    def survey(self) -> None: ...

    def skip(self, layers: Sequence[int]) -> None: ...

    def shortlist(self, all_rows: int, capacity: int, rows: NDArray[np.int32]) -> None: ...

    def close(self) -> None: ...


class PackedWeights(Protocol):
    """For one model, and all of its contexts."""

    def workspace(self, most_threads: int) -> Workspace: ...

    def read_ahead(self) -> None:
        """Between passes: start on what the next one will need from the disk."""

    def close(self) -> None: ...


class Kernels(Protocol):
    fingerprint: str

    def packed_weights(self, most_bytes: int, streaming: Streaming | None) -> PackedWeights: ...
