"""Writes the C header with the codebooks of the IQ1, IQ2 and IQ3 formats, from the `gguf` package."""

from pathlib import Path

import numpy as np

_WITH_CODEBOOKS = ("IQ1_S", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")


def write_header(folder: Path) -> None:
    """An entry is a word. Its byte i has column i in the low nibble, and any column 4 + i in the high one.

    A nibble is the rank of the column's value among the few that the format has.
    """
    from gguf import quants  # Slow to import.

    lines = ["#include <stdint.h>"]
    for name in _WITH_CODEBOOKS:
        table = getattr(quants, name)
        table.init_grid()
        ranks = np.searchsorted(table.grid_map, table.grid[0, 0])
        shifts = np.array([0, 8, 16, 24, 4, 12, 20, 28][: ranks.shape[1]])
        words = ", ".join(map(hex, (ranks << shifts).sum(axis=1)))
        lines.append(f"static const uint32_t {name}_CODEBOOK[] = {{{words}}};")
    (folder / "codebooks.h").write_text("\n".join(lines) + "\n", encoding="ascii")
