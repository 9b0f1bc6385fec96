"""Rewrite GBNF as people write it into what llama.cpp accepts, and locate llama.cpp's errors in it."""

import re
from collections.abc import Iterator

_PART = re.compile(
    r'#[^\n]*|"(?:[^"\\]|\\.)*+"|!?<(?:\[\d+\]|[^\s>]+)>|\[(?:[^\]\\]|\\.)*+\]|[\w-]+|::=|\s+|.', re.DOTALL
)


def mended(gbnf: str) -> str:
    """Rewrite underscores in rule names, and a `|` that starts a line. Every line keeps its number."""
    parts: list[str] = []
    last = 0
    """The index of the last part that is neither white space nor a comment."""
    for part in _PART.findall(gbnf):
        if part == "|" and parts and "\n" in "".join(parts[last + 1 :]):
            parts[last] += "" if parts[last] == "::=" else " |"
            continue
        parts.append(part.replace("_", "--") if re.match(r"[\w-]", part) else part)
        last = last if part.isspace() or part.startswith("#") else len(parts) - 1
    return "".join(parts)


def named_tokens(gbnf: str) -> Iterator[tuple[int, str]]:
    """Yields the line number and the text of each token reference, such as `<[1]>` or `<think>`."""
    for part in _PART.finditer(gbnf) if "<" in gbnf else ():
        if part[0].startswith("<") and len(part[0]) > 1:
            yield gbnf.count("\n", 0, part.start()) + 1, part[0]


def flaw(gbnf: str, complaint: str) -> str:
    """Shorten llama.cpp's parse error, which quotes all the rest of the grammar, and add its line number."""
    what, is_quoted, rest = complaint.partition(" at ")
    what = what.partition("\n")[0][:200].strip()
    first = rest.partition("\n")[0]
    if name := re.search(r"'([\w-]+)'", what):
        used = (part.start() for part in _PART.finditer(gbnf) if part[0] == name[1])
    else:
        used = (hit.start() for hit in re.finditer(re.escape(first) + "$", gbnf, re.MULTILINE) if is_quoted)
        used = (at for at in used if rest.startswith(gbnf[at : at + 200].rstrip()))
    what = what.replace("--", "_")
    if (at := next(used, None)) is None:
        return what
    line = gbnf.count("\n", 0, at) + 1
    return f"line {line}: {what} at {first[:40]}" if first.strip() else f"line {line}: {what}"
