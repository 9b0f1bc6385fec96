"""Highlights code a line at a time."""

from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.token import Comment, String, is_token_subtype
from pygments.util import ClassNotFound
from rich.syntax import ANSI_DARK, ANSISyntaxTheme
from rich.text import Text

# This theme uses the terminal's own colours, which suit its background.
_THEME = ANSISyntaxTheme(ANSI_DARK)
_LOOK_BACK = 30


class Highlighter:
    def __init__(self, language: str) -> None:
        self._lexer: Lexer | None
        try:
            self._lexer = get_lexer_by_name(language) if language else None
        except ClassNotFound:
            self._lexer = None
        self._open: list[str] = []
        """The earlier lines of a string or comment that is still open.

        They are lexed again with each line.
        """

    def line(self, line: str) -> Text:
        text = Text(line)
        if self._lexer is None:
            return text
        before = "".join(self._open)
        inside = False
        for start, kind, value in self._lexer.get_tokens_unprocessed(f"{before}{line}\n"):
            if value.strip() and (end := start + len(value) - len(before)) > 0:
                text.stylize(_THEME.get_style_for_token(kind), max(start - len(before), 0), end)
            inside = is_token_subtype(kind, String) or is_token_subtype(kind, Comment.Multiline)
        # Always keep the first line, which opened the string or comment.
        self._open = [*self._open[:1], *self._open[1:][-_LOOK_BACK:], f"{line}\n"] if inside else []
        return text
