"""Finds and writes fenced code blocks in Markdown."""

import re

_OPENING = re.compile(r"( *)(`{3,}(?=[^`]*$)|~{3,}).*")


def first_code_block(text: str) -> str | None:
    """Returns the first code block without its fences, even if the end of the text cuts it short."""
    return _first_block(text)[0]


def has_whole_code_block(text: str) -> bool:
    return _first_block(text)[1]


def _first_block(text: str) -> tuple[str | None, bool]:
    lines = iter(text.split("\n"))
    if not (opening := next(filter(None, map(_OPENING.fullmatch, lines)), None)):
        return None, False
    indent, fence = opening.groups()
    code: list[str] = []
    for line in lines:
        is_nested = len(line) - len(line.lstrip(" ")) >= len(indent) + 4
        if line.strip().startswith(fence) and not line.strip().strip(fence[0]) and not is_nested:
            return "\n".join(code), True
        code.append(line.removeprefix(indent))
    return "\n".join(code), False


def labelled(name: str, content: str) -> str:
    """Returns a file's text under its name, inside a fence that nothing in the text can close."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", content))])
    return f"{name}:\n{fence}\n{content}\n{fence}"
