"""Turns the keys and values that people write into typed settings, or says what is wrong with them."""

import json
import os
import re
import reprlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

from draftline.errors import InputError, suggestion
from draftline.settings.addresses import address_text, parse_address
from draftline.settings.coercion import coerced, seconds
from draftline.settings.llama_flags import llama_flags
from draftline.settings.schema import (
    DRAFTERS,
    FILES,
    MODEL_DEFAULTS,
    OPTIONS,
    SWITCHES,
    TYPES,
    key,
    parse_bias,
)
from draftline.text.files import Text
from draftline.text.wrapping import INPUT, names_in

Layer = dict[str, Any]
"""Checked values from one source, by setting name."""

UNDONE_BY_EMPTY = FILES | {"reasoning_effort", "encoding"}
"""The settings for which an empty text undoes what a lower level set."""

_NAMES = {key(name): name for name in OPTIONS} | {
    alias[2:]: name for name, option in OPTIONS.items() for alias in option.aliases if alias.startswith("--")
}
_MEANT = {"profile": "extends"} | {
    alias.lstrip("-"): key(name) for name, option in OPTIONS.items() for alias in option.aliases
}
_ALL_LAYERS = 9999
# What may separate the items of each.
_LISTS = {"rpc": r"[,\s]+", "tensor_split": r"[,/\s]+", "lora": "", "logit_bias": r"[,\s]+"}
# What tells the text of each from a path.
_JSON = re.compile(r'\s*(\{\s*["}]|\[\s*[{\]])')
_INLINE = {"json_schema": _JSON, "tools": _JSON, "grammar": re.compile(r".*::=|\s*\{\s*\"", re.DOTALL)}
_EXPECTED = {
    **dict.fromkeys(SWITCHES, "true or false"),
    **dict.fromkeys([*FILES, "lora"], "the path of a file"),
    **dict.fromkeys(_INLINE, "the path of a file, or what that would hold"),
    "drafters": f"one or more of {', '.join(DRAFTERS)}",
    "encoding": "the name of an encoding, such as cp1252, cp1250, mac-roman or shift-jis",
    "keep_alive": "a time of up to 720h, such as 90s, 5m or 1h, or 0",
    "logit_bias": "token ids with what to add to them, such as 15043+2 or 15043-inf",
    "prompt_template": f"text with {INPUT} in it, or in a batch with a column's name in braces",
    "rpc": "addresses such as 127.0.0.1:50052",
    "stop": "text that is not empty",
    "template_variables": 'a JSON object such as {"preserve_thinking": true}',
    "tensor_split": "numbers from 0 up that are not all 0, such as 3,1",
}


def normal_key(written: str) -> str:
    return key(written.strip().lower().removeprefix("--"))


def name_of(written: str, describe: Callable[[str], str]) -> str:
    """The setting that a key stands for."""
    if name := _NAMES.get(normal_key(written)):
        return name
    bare = normal_key(written).lstrip("-")
    flag = llama_flags().get(f"--{bare}") or llama_flags().get(f"-{bare}")
    if flag and flag.kind == "alias" and (name := _NAMES.get(normal_key(flag.meaning).removesuffix("={}"))):
        return name
    if flag and flag.kind == "not-needed":
        raise InputError(f"{describe(written)} is not needed, as {flag.meaning}: remove it.")
    advice = suggestion(
        _MEANT.get(bare, bare), [*_NAMES, "extends", "description"], "`draftline run --help` lists them"
    )
    raise InputError(f"{describe(written)} is not a known key: {advice}")


def check_layer(values: Mapping[str, object], describe: Callable[[str], str]) -> Layer:
    """Checks one source's values. `describe` tells the user where a key was written."""
    layer: Layer = {}
    for written, value in values.items():
        name = name_of(written, describe)
        if name in layer:
            raise InputError(f"{describe(written)} sets {key(name)} a second time: keep one of the two.")
        try:
            layer[name] = _convert(name, value)
        except (ValueError, LookupError):
            raise InputError(
                f"{describe(written)} must be {_expected(name)}, not {reprlib.repr(value)}."
            ) from None
    return layer


def choices(name: str) -> tuple[str, ...]:
    kinds = (TYPES[name], *get_args(TYPES[name]))
    return next((get_args(kind) for kind in kinds if get_origin(kind) is Literal), ())


def _convert(name: str, value: object) -> Any:
    kind, option = TYPES[name], OPTIONS[name]
    if isinstance(value, bool) and name not in SWITCHES:
        raise ValueError
    if name.startswith("gpu_layers") and value in ("all", "auto"):
        return _ALL_LAYERS if value == "all" else None
    if kind == int | None and value in (-1, "-1") and not name.startswith(("ctx_size", "draft_max")):
        return None
    if name in MODEL_DEFAULTS and value is None:
        return None
    if name in UNDONE_BY_EMPTY and value == "":
        return None
    if name in FILES:
        return _source(name, value)
    if name == "template_variables" and value is not None:
        return _json_object(value)
    if name == "logit_bias" and isinstance(value, Mapping):
        value = [f"{token}{_signed(bias)}" for token, bias in value.items()]
    elif name in _LISTS:
        value = _listed(name, value)
    if isinstance(value, Path) and name in ("model", "draft"):
        value = str(value)
    if isinstance(value, str) and choices(name):
        value = value.strip().lower()
    if isinstance(value, str | None) and get_origin(kind) is tuple:
        value = () if value is None else (value,)

    result = coerced(kind, seconds(value) if name == "keep_alive" else value)
    if result is None:
        return None
    if name == "drafters":
        result = tuple(word.strip().lower() for words in result for word in words.split(","))
        if not set(result) <= set(DRAFTERS):
            raise ValueError
    if name == "encoding":
        "a".encode(result)  # Raises LookupError for an unknown one.
    if name == "logit_bias":
        dict(map(parse_bias, result))
    if name == "rpc":
        result = tuple(dict.fromkeys(address_text(*parse_address(address)) for address in result))
    if name == "tensor_split" and result and (min(result) < 0 or not 0 < sum(result) < 10**15):
        raise ValueError
    if name == "prompt_template" and result and not names_in(result):
        raise ValueError
    too_low = option.low is not None and result < option.low
    too_high = option.high is not None and result > option.high
    if too_low or too_high or (name == "stop" and "" in result):
        raise ValueError
    return result


def _json_object(value: Any) -> str | None:
    """Takes an object or its JSON. An empty one undoes what a lower level set."""
    try:
        given = {**(json.loads(value or "{}") if isinstance(value, str) else value)}
        text = json.dumps(given, ensure_ascii=False)
    except (TypeError, RecursionError):
        raise ValueError from None
    text.encode()  # Raises for half of a surrogate pair.
    return text if given else None


def _signed(bias: object) -> str:
    """Writes a bias with its sign. As in llama-server, false bans the token."""
    if bias is True or not isinstance(bias, int | float):
        raise ValueError
    return "-inf" if bias is False else f"{bias:+}"


def _source(name: str, value: Any) -> Path | Text | None:
    """Checks a path, or text given in its place. From Python, a schema may be a dict or a Pydantic class."""
    if value is None or (isinstance(value, Text) and Text in get_args(TYPES[name])):
        return value
    if _INLINE.get(name) is _JSON and not isinstance(value, str | os.PathLike):
        try:
            is_model = (
                name == "json_schema" and isinstance(value, type) and hasattr(value, "model_json_schema")
            )
            if is_model or isinstance(value, dict | list | tuple):
                return Text(json.dumps(value.model_json_schema() if is_model else value))
        except (TypeError, RecursionError):
            raise ValueError from None
    if isinstance(value, str) and name in _INLINE and _INLINE[name].match(value):
        return Text(value)
    if not isinstance(value, str | os.PathLike):
        raise ValueError
    return Path(value)


def _listed(name: str, value: object) -> list[object]:
    """Returns a list from one value or several. A string may hold several, and `none` is an empty list."""
    items = [*value] if isinstance(value, list | tuple) else [] if value is None else [value]
    if any(isinstance(item, bool) for item in items):
        raise ValueError
    if separators := _LISTS[name]:
        items = [
            part
            for item in items
            for part in (re.split(separators, item.strip()) if isinstance(item, str) else [item])
        ]
    return [item for item in items if not (isinstance(item, str) and item.lower() in ("", "none"))]


def _expected(name: str) -> str:
    kind, option = TYPES[name], OPTIONS[name]
    if words := choices(name):
        return " or ".join(words)
    if option.low is not None and name not in _EXPECTED:
        number = "a number" if kind in (float, float | None) else "a whole number"
        upper = "up" if option.high is None else f"to {option.high}"
        return f"{number} from {option.low} {upper}"
    return _EXPECTED.get(name, "text")
