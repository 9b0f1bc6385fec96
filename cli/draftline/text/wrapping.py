"""Fills in `--prompt-template`, a text with `{input}` in it, or in a batch the names of columns."""

import re
from collections.abc import Mapping

INPUT = "{input}"

_PLACE = re.compile(r'\{((?!\d+(?:,\d*)?\})[\w#$%][^{}"\n:]{0,99})\}')


def names_in(template: str) -> list[str]:
    """Returns the names in braces, in lower case. Other braces, as in an example of JSON, are only text."""
    return [*dict.fromkeys(name.lower() for name in _PLACE.findall(template))]


def filled(template: str, values: Mapping[str, str]) -> str:
    """Fills in a template. Braces in the values stay as they are, as do those around an unknown name."""
    return _PLACE.sub(lambda place: values.get(place[1].lower(), place[0]), template)
