"""What a streamed reply leaves in an emulated window."""

import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from rich.console import Console

from draftline.commands.terminal import live
from draftline.engine.reply import Piece
from tests.rigs.terminal import Window

REPLY = '''# A *title*
Roses are **red**,
2*3*4 is `__init__` or __init__ <b>[bold]</b> [/INST] \x1b[2J [a](http://b.c)

1. The first item is long enough to wrap around the window.
   - 天天 nested

| name | n |
|---|--:|
| a \\| b | 1 |
```python
def f():
\t"""One
    def two"""
```
> Done'''

SHOWN = '''A title
Roses are red,
2*3*4 is __init__ or __init__
<b>[bold]</b> [/INST] ␛[2J a
(http://b.c)

1. The first item is long enough to
   wrap around the window.
   • 天天 nested

name    n
─────────
a | b   1
```python
def f():
    """One
    def two"""
```
│ Done'''


@pytest.fixture(autouse=True)
def _always_draw(monkeypatch):
    monkeypatch.setattr(live, "_DRAWING_SHARE", float("inf"))


def written(pieces, rows=6, **options):
    console = Console(
        file=io.StringIO(), force_terminal=True, color_system="standard", width=40, height=rows, **options
    )
    live.write_markdown(pieces, console)
    return console.file.getvalue()


def window_of(pieces, rows=6, **options):
    window = Window(40, rows)
    window.feed(written(pieces, rows, **options).replace("\n", "\r\n").encode())
    return window


def cut(text, size):
    return [Piece(text[at : at + size], None) for at in range(0, len(text), size)]


def style_of(window, word):
    row = next(at for at, line in enumerate(window.text.split("\n")) if word in line)
    return window.cells[row][window.text.split("\n")[row].index(word)]


@pytest.mark.parametrize("size", [1, 3, 7, 1000])
def test_markdown_comes_out_the_same_however_it_arrives(size):
    window = window_of(cut(REPLY, size))
    assert window.text == SHOWN
    assert (style_of(window, "red").bold, style_of(window, "Roses").bold) == (True, False)
    assert (
        style_of(window, "def two").fg
        == style_of(window, '"""One').fg
        != style_of(window, "def f").fg
        != "default"
    )


@pytest.mark.parametrize(
    "text",
    [
        "x = a**2 + b**2",
        "rm *.txt *.log src/*/*.py",
        "calls[0](a.b)",
        "    # comment",
        "f(*args, **kw) * 2 * x",
    ],
)
def test_code_outside_a_fence_keeps_every_character(text):
    assert window_of(cut(text, 3)).text == text


def test_no_color_is_honoured():
    assert {cell.fg for row in window_of(cut(REPLY, 5), no_color=True).cells for cell in row} == {"default"}


def test_a_line_taller_than_the_window_appears_once():
    words = [f"word{n}" for n in range(120)]
    assert window_of(cut(" ".join(words), 4), rows=4).text.split() == words


def test_a_row_that_has_not_changed_is_not_written_again():
    text = " ".join(f"word{n}." for n in range(60))
    assert written([Piece(f"{word} ", None) for word in text.split()], rows=24).count("word0.") <= 7


def test_thinking_is_dim_and_apart():
    output = written([Piece("So **x**", None, thinking=True), Piece("Yes", None)])
    assert "\x1b[2mSo **x**" in output
    assert window_of([Piece("So", None, thinking=True), Piece("Yes", None)]).text == "So\n\nYes"


@settings(max_examples=60)
@given(st.lists(st.sampled_from([*"ab*`|-#>\n \t[]_<\\", "```", "**", "~~", "1. ", "|-|\n"]), max_size=50))
def test_no_letter_is_lost_or_repeated(parts):
    text = "".join(parts)
    shown = window_of(cut(text, 2), rows=24).text
    assert [letter for letter in shown if letter in "ab"] == [letter for letter in text if letter in "ab"]


@pytest.mark.parametrize("mark", ["`", "**", "~~"])
def test_a_mark_that_closes_far_down_a_line_taller_than_the_window_loses_no_text(mark):
    text = f"Start {mark}{'abcdefg ' * 60}end{mark} and more."
    assert window_of(cut(text, 3)).text == window_of(cut(text, 1000)).text
