"""Text that grows at the bottom of a terminal, where the last rows may still change."""

from collections.abc import Iterable, Sequence

from rich.color import ColorSystem
from rich.console import Console
from rich.segment import Segment

Row = str
"""One row of the window, with its escape codes."""

_SYSTEMS = {
    "standard": ColorSystem.STANDARD,
    "256": ColorSystem.EIGHT_BIT,
    "truecolor": ColorSystem.TRUECOLOR,
}


class Screen:
    """Redraws from the first row that changed, but never a row that may have scrolled out of the window."""

    def __init__(self, console: Console) -> None:
        self._console = console
        self._system = _SYSTEMS.get(console.color_system or "")
        self._shown: list[Row] = []
        """The rows that may change. The cursor is at the start of the row below."""

    def row(self, segments: Iterable[Segment]) -> Row:
        if self._console.no_color:
            segments = Segment.remove_color(segments)
        return "".join(
            style.render(text, color_system=self._system) if style else text for text, style, _ in segments
        )

    def draw(self, final: Sequence[Row], changing: Sequence[Row], height: int) -> None:
        """Replace the rows that were still changing with `final`, followed by `changing`."""
        rows = [*final, *changing]
        out_of_reach = max(len(self._shown) - (height - 1), 0)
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
