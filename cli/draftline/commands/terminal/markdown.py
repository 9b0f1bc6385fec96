"""Renders Markdown as rows of a terminal, a line at a time.

Rich's own renderer needs whole blocks, joins lines and drops whatever looks like HTML. Here a finished line
is never looked at again, which keeps drawing cheap however long a reply gets, and no text goes missing.
"""

import re
from collections.abc import Iterator
from itertools import accumulate

from rich import box
from rich.cells import chop_cells
from rich.console import Console
from rich.segment import Segment
from rich.style import Style
from rich.table import Table
from rich.text import Text

from draftline.commands.terminal.code import Highlighter

Rows = list[list[Segment]]

# Stricter than CommonMark, so that a**2 + b**2, src/*/*.py and calls[0](x) stay as they are.
_APART, _NOT_A_PATH = r"[A-Za-z0-9_*/\\]", r"(?=[^\s*./])"
_SPAN = re.compile(
    r"(?P<ticks>`{1,2})(?P<code>[^`].*?)(?P=ticks)"
    rf"|(?<!{_APART})\*\*\*{_NOT_A_PATH}(?P<both>.+?)(?<=\S)\*\*\*(?!{_APART})"
    rf"|(?<!{_APART})\*\*{_NOT_A_PATH}(?P<strong>.+?)(?<=\S)\*\*(?!{_APART})"
    rf"|(?<!{_APART})\*{_NOT_A_PATH}(?P<stress>[^*]+)(?<=[^\s/])\*(?!{_APART})"
    r"|(?<![\w~])~~(?P<struck>[^\s~][^~]*)~~"
    r"|(?<![\w\])])\[(?P<label>[^][]+)\]\((?P<link>[^\s()]*[:/.][^\s()]*)\)"
)
_OPENING = re.compile(r"`|\*\S|~~|\[")
_STYLES = {
    "code": Style(color="cyan"),
    "both": Style(bold=True, italic=True),
    "strong": Style(bold=True),
    "stress": Style(italic=True),
    "struck": Style(strike=True),
    "link": Style(underline=True),
}
_DIM, _HEADING = Style(dim=True), Style(bold=True, underline=True)

_FENCE = re.compile(r"\s*(`{3,}(?!.*`)|~{3,})\s*(\S*)")
_LEAD = re.compile(r"(\s*)(?:(?<!    )(#{1,6}) +|([-*+]) +|(\d{1,9}[.)] +)|(>) ?)?")
_RULE = re.compile(r"\s*([-*_])( *\1){2,}\s*")
_DIVIDER = re.compile(r"[\s|:]*-[-\s|:]*")


class Markdown:
    def __init__(self, console: Console, width: int) -> None:
        self.width = width
        self._console = console
        self._fence = ""
        self._code: Highlighter | None = None
        self._table: list[str] = []

    def line(self, line: str, *, thinking: bool = False) -> Rows:
        """Take a finished line. Returns the rows that will no longer change."""
        if thinking:
            return self.peek(line, thinking=True)
        if self._code:
            if line.strip().startswith(self._fence) and not line.strip().strip(self._fence[0]):
                self._code = None
                return self._folded(Text(line, _DIM))
            return self._folded(self._code.line(line))
        if line.lstrip().startswith("|"):
            self._table.append(line)
            return []
        if fence := _FENCE.match(line):
            self._fence, self._code = fence[1], Highlighter(fence[2])
            return self.end() + self._folded(Text(line, _DIM))
        return self.end() + self._prose(line)

    def peek(self, line: str, *, thinking: bool = False) -> Rows:
        """Returns provisional rows for a line that is still growing."""
        if thinking:
            return self._wrapped(Text(), Text(line, _DIM))
        if self._code:
            return self._folded(Text(line))
        if self._table:  # Its columns are not known before its end, so only its latest line shows.
            return self._folded(Text(line or self._table[-1], _DIM))[:1]
        rows, reach = self._prose(line), self._console.height - 1
        # Closing an open `*` or backtick restyles the rows after it, so those must not scroll out of view.
        if len(rows) > reach and (mark := _OPENING.search(_SPAN.sub(lambda span: " " * len(span[0]), line))):
            return rows[: max(len(self._prose(line[: mark.start()])) - 2, 0) + reach]
        return rows

    def end(self) -> Rows:
        """Finish the table that was being gathered, if any, and return its rows."""
        lines, self._table = self._table, []
        rows = [re.split(r"(?<!\\)\|", line.strip().removeprefix("|").removesuffix("|")) for line in lines]
        if len(lines) < 2 or not _DIVIDER.fullmatch(lines[1]) or self.width < 6 * max(map(len, rows)):
            return [row for line in lines for row in self._prose(line)]
        table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        heads, _, *body = ([_inline(cell.strip().replace("\\|", "|")) for cell in row] for row in rows)
        for column in range(max(map(len, rows))):
            table.add_column(heads[column] if column < len(heads) else "", overflow="fold")
        for row in body:
            table.add_row(*row)
        return self._console.render_lines(table, self._console.options.update(width=self.width), pad=False)

    def _prose(self, line: str) -> Rows:
        if _RULE.fullmatch(line):
            return [[Segment("─" * self.width, _DIM)]]
        lead = _LEAD.match(line := line.expandtabs(4))
        assert lead
        indent, heading, bullet, number, quote = lead.groups()
        text = _inline(line[lead.end() :])
        if heading:
            text.stylize(_HEADING)
        return self._wrapped(
            Text(indent[: self.width // 2] + ("• " if bullet else "│ " if quote else number or "")), text
        )

    def _wrapped(self, lead: Text, text: Text) -> Rows:
        """Wrap text at words. Later rows start below the text, not below the bullet."""
        width = max(self.width - lead.cell_len, 2)
        text.expand_tabs(4)
        lines = [text] if text.cell_len <= width else text.wrap(self._console, width, overflow="fold")
        return [
            [Segment(" " * lead.cell_len if at else lead.plain), *self._segments(line)]
            for at, line in enumerate(lines)
        ]

    def _folded(self, text: Text) -> Rows:
        """Break code exactly at the window's edge, so that none of its spaces is lost."""
        text.expand_tabs(4)
        ends = list(accumulate(map(len, chop_cells(text.plain, self.width))))
        return [list(self._segments(line)) for line in (text.divide(ends[:-1]) if len(ends) > 1 else [text])]

    def _segments(self, text: Text) -> Iterator[Segment]:
        yield from Segment.apply_style(text.render(self._console), self._console.get_style(text.style))


def _inline(source: str) -> Text:
    text, end = Text(), 0
    for found in _SPAN.finditer(source):
        kind = found.lastgroup or ""
        text.append(source[end : found.start()])
        inner = Text(found[kind]) if kind == "code" else _inline(found["label" if kind == "link" else kind])
        inner.stylize(_STYLES[kind])
        text.append(inner).append(f" ({found[kind]})" if kind == "link" else "", _DIM)
        end = found.end()
    return text.append(source[end:])
