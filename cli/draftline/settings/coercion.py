"""Turns a written value, such as the text "4" or "yes", into its setting's type.

Pydantic does the same, but importing it would double the time that a warm command takes to start.
"""

import math
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin

_SWITCH_WORDS = dict.fromkeys(("1", "on", "t", "true", "y", "yes"), True)
_SWITCH_WORDS |= dict.fromkeys(("0", "off", "f", "false", "n", "no"), False)
_SECONDS = {"h": 3600, "m": 60, "s": 1}


def coerced(kind: Any, value: Any) -> Any:
    """Returns `value` as a `kind`, or raises `ValueError`."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin in (UnionType, Union):  # Always one type, or None.
        return None if value is None and NoneType in arguments else coerced(arguments[0], value)
    if origin is Literal and isinstance(value, str) and value in arguments:
        return arguments[arguments.index(value)]
    if origin is tuple and isinstance(value, Iterable) and not isinstance(value, str | bytes | Mapping):
        return tuple(coerced(arguments[0], item) for item in value)
    with suppress(TypeError, LookupError, OverflowError):
        return _SCALARS[kind](value.decode() if isinstance(value, bytes) else value)
    raise ValueError


def seconds(value: object) -> object:
    """Reads a duration such as 90s or 1h30m. Anything else is returned as it is."""
    text = value.strip().lower() if isinstance(value, str) else ""
    if not re.fullmatch(r"(?:\d+(?:\.\d+)?[hms])+", text):
        return value
    return sum(float(count) * _SECONDS[unit] for count, unit in re.findall(r"([\d.]+)(\w)", text))


def _switch(value: Any) -> bool:
    return _SWITCH_WORDS[value.lower()] if isinstance(value, str) else {0: False, 1: True}[value]


def _whole(value: Any) -> int:
    if isinstance(value, str):
        return int(re.sub(r"(?<=\d)\.0+$", "", value.strip()))
    if int(value) != value:
        raise ValueError
    return int(value)


def _finite(value: Any) -> float:
    if not math.isfinite(number := float(value)):
        raise ValueError
    return number


_SCALARS: dict[object, Any] = {bool: _switch, int: _whole, float: _finite, str: str.__str__, Path: Path}
