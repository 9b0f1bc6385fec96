"""Hands a JSON Schema to llguidance, which compiles it or says that no value satisfies it."""

import json
from functools import lru_cache
from typing import Any

from llguidance import LLMatcher

from draftline.structured.matcher import UnsupportedError, fresh_matcher

SPACE = r"[ ]|\n[ \t]{0,20}"
"""It is bounded, or a model that is kept from what it wants to say would write spaces for ever."""


def with_options(schema: dict[str, Any]) -> dict[str, Any]:
    return schema | {"x-guidance": {"whitespace_pattern": SPACE, "json_allow_general_unicode_escapes": True}}


def compiled(schema: dict[str, Any]) -> LLMatcher:
    return fresh_matcher(json.dumps({"grammars": [{"json_schema": with_options(schema)}]}))


def is_possible(schema: dict[str, Any]) -> bool:
    """Whether any value satisfies the schema. Raises `UnsupportedError` if llguidance cannot enforce it."""
    return len(schema) == 1 or _is_possible(json.dumps(schema))


@lru_cache(maxsize=1024)
def _is_possible(text: str) -> bool:
    try:
        compiled(json.loads(text))
    except UnsupportedError as error:
        if "Unsatisfiable" in str(error):
            return False
        raise
    return True
