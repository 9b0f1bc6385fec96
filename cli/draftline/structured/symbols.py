"""Writes a reply as symbols: one character for each byte, and one above 255 for each control token.

A marker such as `[TOOL_CALLS]` is often a control token. As a symbol, it cannot be mistaken for the same
letters in ordinary text, and half of a UTF-8 character is no problem either.
"""

import re
from collections.abc import Mapping, Sequence

_FIRST_CONTROL = 256


def of_control(token: int) -> str:
    return chr(_FIRST_CONTROL + token)


def of_bytes(data: bytes) -> str:
    return data.decode("latin-1")


def of_text(text: str, control_tokens: Mapping[str, int]) -> str:
    """Returns the symbols of a text. The name of a control token becomes that token's symbol."""
    names = sorted((name for name in control_tokens if name and name in text), key=len, reverse=True)
    parts = re.split(f"({'|'.join(map(re.escape, names)) or '(?!)'})", text)
    return "".join(
        of_control(control_tokens[part]) if at % 2 else of_bytes(part.encode())
        for at, part in enumerate(parts)
    )


def to_bytes(symbols: str) -> bytes | None:
    """Returns the bytes that the symbols stand for, or None if one of them is a control token."""
    try:
        return symbols.encode("latin-1")
    except UnicodeEncodeError:
        return None


def shared_start(texts: Sequence[str]) -> str:
    first, last = min(texts, default=""), max(texts, default="")
    return first[: next((at for at, symbol in enumerate(first) if symbol != last[at]), len(first))]
