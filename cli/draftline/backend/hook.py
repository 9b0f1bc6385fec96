"""What the backend needs of draftline's kernels. `kernels/native.py` implements these protocols."""

import ctypes
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray


class Streaming(NamedTuple):
    """How to read from disk a model that does not fit in memory."""

    resident: float
    """The share of its matrices that stays in memory."""
    ahead: int
    """How many bytes of the other matrices are read ahead of their use."""


class Workspace(Protocol):
    """The kernels' state for one context."""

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
    """The kernels' copy of one model's weights, which all of its contexts share."""

    def workspace(self, most_threads: int) -> Workspace: ...

    def read_ahead(self) -> None:
        """Starts to read from disk what the next pass will need. It is called between passes."""

    def close(self) -> None: ...


class Kernels(Protocol):
    fingerprint: str

    def packed_weights(self, most_bytes: int, streaming: Streaming | None) -> PackedWeights: ...
