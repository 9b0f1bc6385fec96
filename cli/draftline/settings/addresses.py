"""Parses and prints network addresses, such as the `host:port` of a worker."""

import re

DEFAULT_PORT = 50052
"""The port of a worker."""


def address_text(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def parse_address(text: str) -> tuple[str, int]:
    """Parses `host`, `host:port` or `[IPv6]:port`, and raises ValueError for anything else."""
    found = re.fullmatch(r"(?:tcp://)?(?:\[([\w:.%]+)\]|([\w.-]+))(?::([0-9]{1,5}))?", text.strip())
    if not found or not 0 < (port := int(found[3] or DEFAULT_PORT)) < 2**16:
        raise ValueError(text)
    return found[1] or found[2], port
