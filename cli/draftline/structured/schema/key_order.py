"""Writes a narrowed JSON Schema as a Lark grammar in which an object's keys may come in another order.

llguidance's own grammar for a schema has each key in its place. A model that wrote `limit` first could then
not write an `offset` that the schema lists before it, and that argument would be lost. Here an object's rule
has a bit for each key, which is set once the key is written.
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from llguidance import LLMatcher

from draftline.structured.matcher import UnsupportedError, fresh_matcher
from draftline.structured.schema.matching import SPACE, compiled, with_options

_MOST_KEYS = 64
"""The bits that a rule of llguidance's has."""
_MOST_CHARACTERS = 200_000
_COMMON = f"""
SPACE: /{SPACE}/
gap: SPACE?
comma: SPACE? "," SPACE?
colon: SPACE? ":" SPACE?
"""


def matcher_for(narrowed: dict[str, Any], *, keeps_required_order: bool) -> LLMatcher:
    """Optional keys may come anywhere. A schema whose grammar would be too large keeps its own order."""
    writer = _Writer(narrowed["$defs"], keeps_required_order)
    if (root := _name(narrowed)) in writer.opened:
        with suppress(UnsupportedError):
            rules = (rule for name in writer.reachable(root, writer.opened) for rule in writer.rules(name))
            lark = "\n".join([f"start: {root}", _COMMON, *rules])
            return fresh_matcher(json.dumps({"grammars": [{"lark_grammar": lark}]}))
    return compiled(narrowed)


class _Writer:
    def __init__(self, definitions: dict[str, Any], keeps_required_order: bool) -> None:
        self._definitions, self._keeps_required_order = definitions, keeps_required_order
        self._room = _MOST_CHARACTERS
        self.opened: set[str] = set()
        """The definitions that are written out here. Each of the others is left to llguidance whole."""
        if not all(definitions.values()) and any(not definitions[one] for one in _references(definitions)):
            return  # A value that refers to itself has proved impossible, which only llguidance can prune.
        users = defaultdict(list)
        for name, schema in definitions.items():
            for inner in _references([*filter(_can_open, _options(schema))]):
                users[inner].append(name)
        due = [name for name, schema in definitions.items() if any(map(self._can_vary, _options(schema)))]
        while due:
            self.opened.add(name := due.pop())
            due += users.pop(name, ())

    def reachable(self, root: str, through: set[str] | None = None) -> list[str]:
        found = [root]
        seen = {root}
        for name in found:
            if through is None or name in through:
                found += (new := {*_references(self._definitions[name])} - seen)
                seen |= new
        return found

    def rules(self, name: str) -> Iterator[str]:
        if name not in self.opened:
            yield f"{name}: {self._whole(self._definitions[name])}"
            return
        options = _options(self._definitions[name])
        yield f"{name}: " + " | ".join(f"{name}_{at}" for at in range(len(options)))
        for at, option in enumerate(options):
            if "$ref" in option:
                yield f"{name}_{at}: {_name(option)}"
            elif not _can_open(option):
                yield f"{name}_{at}: {self._whole(option)}"
            elif option["type"] == "array":
                yield f"{name}_{at}: {_array(option)}"
            else:
                yield from self._object(f"{name}_{at}", option)

    def _can_vary(self, option: dict[str, Any]) -> bool:
        if option.get("type") != "object" or not _can_open(option) or len(keys := _keys(option)) < 2:
            return False
        return not self._keeps_required_order or len(keys) > len(option["required"])

    def _whole(self, schema: dict[str, Any]) -> str:
        names = {name for inner in {*_references(schema)} for name in self.reachable(inner)}
        definitions = {name: self._definitions[name] for name in names}
        text = json.dumps(with_options(schema | {"$defs": definitions}))
        self._room -= len(text)
        if self._room < 0:  # Each part has its own copy of what it refers to.
            raise UnsupportedError
        return f"%json {text}"

    def _object(self, rule: str, option: dict[str, Any]) -> Iterator[str]:
        firsts, others, needed = [], [], ""
        for bit, key in enumerate(_keys(option)):
            literal = json.dumps(json.dumps(key, ensure_ascii=False), ensure_ascii=False)
            yield f"{rule}_{bit}: {literal} colon {_name(option['properties'][key])}"
            is_required, is_free = key in option["required"], f"bit_clear({bit})"
            if is_required and needed and self._keeps_required_order:
                is_free = f"and({is_free}, {needed})"
            else:
                firsts.append(f"{rule}_{bit} {rule}_rest::{1 << bit:#x}")
            others.append(f"comma {rule}_{bit} {rule}_rest::set_bit({bit}) %if {is_free}")
            if is_required:
                is_implied = self._keeps_required_order or not needed
                needed = f"bit_set({bit})" if is_implied else f"and(bit_set({bit}), {needed})"
        starts = [f'"{{" gap {first}' for first in firsts] + ['"{" gap "}"'] * (not needed)
        yield f"{rule}: {' | '.join(starts)}"
        if firsts:
            yield f"{rule}_rest::_: " + " | ".join([*others, f'gap "}}"{needed and " %if " + needed}'])


def _array(option: dict[str, Any]) -> str:
    leading, fewest, most = [*map(_name, option["prefixItems"])], option["minItems"], option.get("maxItems")
    if most == 0:
        return '"[" gap "]"'
    items = leading or [_name(option["items"])]
    text = " comma ".join(items)
    if option["items"] and most != len(items):
        limit = "" if most is None else most - len(items)
        text += f" (comma {_name(option['items'])}){{{max(fewest - len(items), 0)},{limit}}}"
    return f'"[" gap {text} gap "]"' + ' | "[" gap "]"' * (not fewest)


def _can_open(option: dict[str, Any]) -> bool:
    """An object that takes keys which it does not name, or that names very many, keeps its order."""
    if option.get("type") != "object":
        return "$ref" in option or option.get("type") == "array"
    has_other_keys = option["additionalProperties"] or option.get("patternProperties")
    return not has_other_keys and len(_keys(option)) <= _MOST_KEYS


def _keys(option: dict[str, Any]) -> list[str]:
    return [key for key, value in option["properties"].items() if value]


def _options(schema: Any) -> list[dict[str, Any]]:
    return schema.get("anyOf", [schema]) if schema else []


def _name(reference: dict[str, Any]) -> str:
    return str(reference["$ref"]).rpartition("/")[2]


def _references(value: Any) -> Iterator[str]:
    """Yields the definitions that a schema, or a collection of them, names directly."""
    if isinstance(value, dict) and isinstance(value.get("$ref"), str):
        yield _name(value)
    elif isinstance(value, list | dict) and not (
        isinstance(value, dict) and isinstance(value.get("enum"), list)
    ):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _references(inner)
