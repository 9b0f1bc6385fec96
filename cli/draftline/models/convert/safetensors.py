"""Read safetensors files with NumPy alone, since the `safetensors` package cannot load BF16 into NumPy."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from draftline.errors import InputError, brief

# NumPy has no BF16, so it is read as raw 16-bit integers: the upper half of a float32.
_DTYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_MAX_HEADER_BYTES = 100 * 2**20


@dataclass(frozen=True)
class Tensor:
    path: Path
    offset: int
    format: str
    shape: tuple[int, ...]

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(_DTYPES[self.format])

    def read(self) -> NDArray[Any]:
        """Returns the values in their stored type."""
        values = np.fromfile(self.path, self.dtype, math.prod(self.shape), offset=self.offset)
        return values.reshape(self.shape)

    def read_float32(self) -> NDArray[np.float32]:
        stored = self.read()
        if self.format == "BF16":
            return (stored.astype(np.uint32) << 16).view(np.float32)
        return stored.astype(np.float32)


def read_index(path: Path) -> dict[str, Tensor]:
    try:
        with path.open("rb") as file:
            start = file.read(8)
            if start == b"version ":
                raise InputError(f"{path} is a Git LFS pointer, not weights: run `git lfs pull` in its repo.")
            length = int.from_bytes(start, "little")
            if length > _MAX_HEADER_BYTES:
                raise ValueError("header length")
            entries = json.loads(file.read(length))
        size = path.stat().st_size
        for unneeded in (
            "__metadata__",
            "embeddings.position_ids",
        ):  # The second is BERT's 0, 1, 2 and so on.
            entries.pop(unneeded, None)
        return {name: _tensor(path, name, entry, 8 + length, size) for name, entry in entries.items()}
    except OSError as error:
        raise InputError(f"{path} cannot be read ({brief(error)}): download it again.") from None
    except (ValueError, TypeError, KeyError, AttributeError, RecursionError):
        raise InputError(f"{path} is cut short, or is not a safetensors file: download it again.") from None


def _tensor(path: Path, name: str, entry: dict[str, Any], data_start: int, file_size: int) -> Tensor:
    if entry["dtype"] not in _DTYPES:
        raise InputError(
            f"{path} stores {name} as {entry['dtype']}, and only {', '.join(_DTYPES)} can be converted: "
            "use the model's unquantized weights, or a GGUF of it."
        )
    begin, end = entry["data_offsets"]
    if not all(type(number) is int and number >= 0 for number in (begin, end, *entry["shape"])):
        raise ValueError("numbers")
    tensor = Tensor(path, data_start + begin, entry["dtype"], tuple(entry["shape"]))
    if end - begin != math.prod(tensor.shape) * tensor.dtype.itemsize or data_start + end > file_size:
        raise ValueError("extent")
    return tensor
