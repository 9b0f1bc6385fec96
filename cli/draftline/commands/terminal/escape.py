"""Keeps a terminal from obeying text that came from a model, a file or a user."""

# Each control character is shown as its picture, such as ␛. Line breaks and tabs are text.
_PICTURES = {code: chr(0x2400 + code) for code in range(32) if chr(code) not in "\n\t"}
_PICTURES |= {0x7F: "\u2421"} | {code: f"\\x{code:02x}" for code in range(0x80, 0xA0)}


def inert(text: str) -> str:
    return text.translate(_PICTURES)
