"""Draws text that grows at the bottom of a terminal, where the last rows may still change."""

from collections.abc import Iterable, Sequence

from rich.console import COLOR_SYSTEMS, Console
from rich.segment import Segment


class Screen:
    """Redraws from the first row that changed, but never a row that may have scrolled out of the window."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._system = COLOR_SYSTEMS.get(console.color_system or "")
        self._shown: list[str] = []
        """The rows that may change, with their escape codes. The cursor is at the start of the row below."""

    def _row(self, segments: Iterable[Segment]) -> str:
        if self._console.no_color:
            segments = Segment.remove_color(segments)
        return "".join(
            style.render(text, color_system=self._system) if style else text for text, style, _ in segments
        )

    def draw(self, final: Sequence[list[Segment]], changing: Sequence[list[Segment]]) -> None:
        """Replaces the rows that were still changing with `final`, followed by `changing`."""
        rows = [*map(self._row, [*final, *changing])]
        out_of_reach = max(len(self._shown) - (self._console.height - 1), 0)
        differing = (at for at, (old, new) in enumerate(zip(self._shown, rows, strict=False)) if old != new)
        same = next((at for at in differing if at >= out_of_reach), min(len(self._shown), len(rows)))
        up = len(self._shown) - same
        text = f"\x1b[{up}A" if up else ""
        # Rows must be narrower than the window: erasing after a full row would remove its last character.
        text += "".join(f"{row}\x1b[K\n" for row in rows[same:])
        if len(rows) < len(self._shown):
            text += "\x1b[J"  # Erase the old rows below.
        self._shown = rows[len(final) :]
        self._console.file.write(text)
        self._console.file.flush()
