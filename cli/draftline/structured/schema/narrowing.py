"""Rewrite a schema in the keywords that llguidance enforces.

`$ref` and `allOf` are merged away, and unions are multiplied out, so each value has one plain schema. The
result is narrower than the original where that helps a model: an object gets only the properties that are
named. It is wider where no grammar can express a keyword, and then `needs_guard` is set.
"""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from draftline.structured.schema import scalars
from draftline.structured.schema.document import Document, Schema, UnsupportedError, is_long_integer, types_of
from draftline.structured.schema.guard import matches, validator_of
from draftline.structured.schema.matching import is_possible
from draftline.structured.schema.patterns import rewritten
from draftline.structured.schema.scalars import counts, every

Given = Sequence[Schema | bool]
"""Schemas that must all hold."""
_Taken = frozenset[tuple[int, str]]
"""The unions from which a branch has been chosen already, by the id of their schema and their keyword."""

MOST_VALUES = 20_000
_MOST_DEPENDENCIES = 4
"""How many of an object's dependencies become unions. Each doubles its branches. The guard gets the rest."""

_GUARDED = {
    *("not", "if", "oneOf", "contains", "uniqueItems", "propertyNames", "minProperties", "maxProperties"),
    *("dependencies", "dependentRequired", "dependentSchemas", "unevaluatedItems", "unevaluatedProperties"),
}
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")


class Narrowing:
    """With `sort_keys`, properties come in alphabetical order and not in the schema's."""

    def __init__(self, document: Document, *, sort_keys: bool = False) -> None:
        self.needs_guard = self.has_long_integers = False
        self.patterns: set[str] = set()
        self.path: list[str] = []
        """The names of the properties that lead to the part in hand, for an error."""
        self._document, self._sort_keys = document, sort_keys
        self._validator = validator_of(document)
        self._definitions: dict[str, Schema | bool] = {}
        self._known: dict[object, Schema | bool] = {}
        self._expansions: dict[int, list[Schema] | None] = {}
        self._alive: list[object] = []
        """Schemas are told apart by `id`, which is unique only while they exist."""

    def whole(self, also: Given = ()) -> Schema:
        if (root := self._value([self._document.root, *also])) is False:
            raise UnsupportedError("no value can satisfy it")
        return ({} if root is True else root) | {"$defs": self._definitions}

    def _value(self, given: Given, taken: _Taken = frozenset()) -> Schema | bool:
        if (parts := self._expanded(given)) is None:
            return False
        if (key := (frozenset(map(id, parts)), taken)) in self._known:
            return self._known[key]
        if len(self._known) >= MOST_VALUES:
            raise UnsupportedError(
                f"it has more than {MOST_VALUES:,} parts once its unions are multiplied out"
            )
        self._alive.append(parts)
        name = f"v{len(self._known)}"
        self._known[key] = {"$ref": f"#/$defs/{name}"}  # For any value inside that refers back to this one.
        self.needs_guard |= any(
            part[word] is not False and (word, part[word]) != ("propertyNames", {"type": "string"})
            for part in parts
            for word in _GUARDED & part.keys()
        )
        options = [option for option in self._options(parts, taken) if option is not False]
        self._definitions[name] = options[0] if len(options) == 1 else bool(options) and {"anyOf": options}
        if not options:
            self._known[key] = False
        return self._known[key]

    def _expanded(self, given: Given, above: tuple[int, ...] = ()) -> list[Schema] | None:
        """Returns the schemas and all that they refer to, or None if one of them allows no value."""
        found: dict[int, Schema] = {}
        for schema in given:
            if isinstance(schema, bool) or schema.get("not") in ({}, True):
                if schema is True:
                    continue
                return None
            if id(schema) in above:
                raise UnsupportedError("it is defined as itself")
            if id(schema) not in self._expansions:
                self._alive.append(schema)
                targets = [self._document.target(schema[word]) for word in _REFERENCES if word in schema]
                inner = [*targets, *schema.get("allOf", ()), *_implications(schema)]
                self._expansions[id(schema)] = self._expanded(inner, (*above, id(schema)))
            if (parts := self._expansions[id(schema)]) is None:
                return None
            found |= {id(part): part for part in (schema, *parts)}
        return [*found.values()]

    def _options(self, parts: list[Schema], taken: _Taken) -> list[Schema | bool]:
        if (values := self._listed(parts)) is not None:
            exact = [value for value in values if not is_long_integer(value)]
            self.has_long_integers |= (has_long := len(exact) < len(values))
            return [bool(exact) and {"enum": exact}, has_long and {"type": "integer"}]
        for part in parts:
            for keyword in ("anyOf", "oneOf"):
                if keyword in part and (union := (id(part), keyword)) not in taken:
                    return [self._value([*parts, branch], taken | {union}) for branch in part[keyword]]
        return [self._of_type(kind, parts) for kind in types_of(parts)]

    def _listed(self, parts: list[Schema]) -> list[object] | None:
        """The values of an `enum` or a `const` that satisfy all the rest."""
        lists = [*([value] for value in every(parts, "const")), *every(parts, "enum")]
        if not lists:
            return None
        texts = [{json.dumps(value, sort_keys=True): value for value in values} for values in lists]
        done = {"enum", "const", "allOf", *_REFERENCES}
        rest = [{word: part[word] for word in part.keys() - done} for part in parts]
        is_valid = self._validator.evolve(schema={"allOf": rest}).is_valid
        return [
            value
            for text, value in texts[0].items()
            if all(text in others for others in texts[1:]) and is_valid(value)
        ]

    def _of_type(self, kind: str, parts: list[Schema]) -> Schema | bool:
        match kind:
            case "object":
                return self._object(parts)
            case "array":
                return self._array(parts)
            case "string":
                self._note_patterns(every(parts, "pattern"))
                return scalars.string(parts)
            case "number" | "integer":
                return scalars.number(parts, kind)
        return {"type": kind}

    def _note_patterns(self, patterns: Sequence[str]) -> None:
        self.patterns.update(patterns)
        self.needs_guard |= not all(rewritten(pattern).is_exact for pattern in patterns)

    def _object(self, parts: list[Schema]) -> Schema | bool:
        required = [*dict.fromkeys(name for names in every(parts, "required") for name in names)]
        keys = self._expanded(every(parts, "propertyNames"))
        listed_keys = [] if keys is None else self._listed(keys)
        named = [name for own in every(parts, "properties") for name in own]
        names = [
            *dict.fromkeys([*named, *(key for key in listed_keys or () if isinstance(key, str)), *required])
        ]
        properties = {}
        for name in sorted(names, key=str.lower) if self._sort_keys else names:
            with self._inside(name):
                value = self._value([one for part in parts for one in _of_property(part, name)])
            if value is False and name in required:
                return False
            properties[name] = value
        schema = {"type": "object", "properties": properties, "required": required}
        if listed_keys is not None:
            return schema | {"additionalProperties": False}
        return schema | self._unnamed_properties(parts, keys or [], properties)

    def _unnamed_properties(self, parts: list[Schema], keys: list[Schema], named: Schema) -> Schema:
        patterns = [*dict.fromkeys(one for own in every(parts, "patternProperties") for one in own)]
        self._note_patterns(patterns)
        self.needs_guard |= len(patterns) > 1
        by_pattern: Schema = {}
        for pattern in patterns:
            others = [part.get("additionalProperties", True) for part in parts]
            value = self._value(
                [
                    part.get("patternProperties", {}).get(pattern, other)
                    for part, other in zip(parts, others, strict=True)
                ]
            )
            with suppress(UnsupportedError):  # llguidance refuses patterns that overlap. The first one stays.
                together = dict.fromkeys([*by_pattern, rewritten(pattern).rewritten], True)
                if is_possible({"type": "object", "patternProperties": together}):
                    by_pattern[rewritten(pattern).rewritten] = value

        others = every(parts, "additionalProperties")
        is_wanted = any(isinstance(one, dict) and one for one in others)
        is_needed = counts(parts, "Properties").get("minProperties", 0) > len(named) and not patterns
        is_described = any(value is not False for value in named.values()) or patterns
        other = (is_wanted or is_needed or not is_described) and self._value(others)
        if other is not False and not patterns and (key_patterns := _key_patterns(keys)):
            self._note_patterns(key_patterns)
            by_pattern, other = {rewritten(key_patterns[0]).rewritten: other}, False
        return {"patternProperties": by_pattern, "additionalProperties": other}

    def _array(self, parts: list[Schema]) -> Schema | bool:
        limits, shapes = counts(parts, "Items"), [_shape(part) for part in parts]
        fewest, most = limits.get("minItems", 0), limits.get("maxItems")
        leading = []
        for at in range(max((len(own) for own, _ in shapes), default=0)):
            value = self._value([own[at] if at < len(own) else rest for own, rest in shapes])
            if value is False or at == most:
                most = at
                break
            leading.append(value)
        rests = [rest for _, rest in shapes]
        # A tuple is written whole, and gets further items only if they are described or needed.
        if leading and fewest <= len(leading) and all(rest is True for rest in rests):
            rests = [False]
        if (rest := self._value(rests)) is False:
            most = len(leading)
        elif True in every(parts, "uniqueItems") and (distinct := self._distinct(rests)) is not None:
            most = min(len(leading) + distinct, scalars.ENDLESS if most is None else most)
        if most is not None and most < fewest:
            return False
        if fewest > scalars.ENDLESS:
            raise UnsupportedError(f"it needs more than {scalars.ENDLESS:,} items")
        schema = {
            "type": "array",
            "prefixItems": leading,
            "items": rest,
            "minItems": max(fewest, len(leading)),
        }
        return schema if most is None else schema | {"maxItems": most}

    def _distinct(self, given: Given) -> int | None:
        """How many different values there are, if that is easy to tell."""
        parts = self._expanded(given) or []
        if (values := self._listed(parts)) is not None:
            return len(values)
        lows, highs = every(parts, "minimum"), every(parts, "maximum")
        if types_of(parts) == ["integer"] and lows and highs:
            return int(min(highs) - max(lows)) + 1
        return 2 if types_of(parts) == ["boolean"] else None

    @contextmanager
    def _inside(self, name: str) -> Iterator[None]:
        """After an error, `path` still says where it was."""
        self.path.append(name)
        yield
        self.path.pop()


def _implications(schema: Schema) -> list[Schema]:
    """Returns what follows from keywords that the guard checks, so that a reply seldom runs into it."""
    found: list[Schema] = []
    needs = schema.get("dependencies", {}) | schema.get("dependentRequired", {})
    for name, others in [*(needs | schema.get("dependentSchemas", {})).items()][:_MOST_DEPENDENCIES]:
        then = {"required": others} if isinstance(others, list) else others
        found.append({"anyOf": [{"properties": {name: False}}, {"required": [name], "allOf": [then]}]})
    match schema.get("not"):
        case {"required": [*names], **rest} if names and not rest:
            found.append({"anyOf": [{"properties": {name: False}} for name in names]})
    if "if" in schema and "then" in schema:
        found.append({"anyOf": [{"allOf": [schema["if"], schema["then"]]}, schema.get("else", True)]})
    branches = schema.get("oneOf", ())
    if 1 < len(branches) <= _MOST_DEPENDENCIES and all(
        isinstance(one, dict) and one.keys() == {"required"} for one in branches
    ):
        alone = [[one, *({"not": other} for other in branches if other is not one)] for one in branches]
        found.append({"anyOf": [{"allOf": parts} for parts in alone]})
    return found


def _of_property(part: Schema, name: str) -> list[Schema | bool]:
    found = [own for pattern, own in part.get("patternProperties", {}).items() if matches(pattern, name)]
    if name in part.get("properties", {}):
        found.insert(0, part["properties"][name])
    return found or [part.get("additionalProperties", True)]


def _key_patterns(keys: list[Schema]) -> list[str]:
    """What `propertyNames` asks of a key, as patterns."""
    lengths = counts(keys, "Length")
    by_length = rf"^[\s\S]{{{lengths.get('minLength', 0)},{lengths.get('maxLength', '')}}}$"
    return [*every(keys, "pattern"), *[by_length] * bool(lengths)]


def _shape(part: Schema) -> tuple[list[Any], Schema | bool]:
    """The schemas of an array's first items, and that of the rest."""
    if isinstance(items := part.get("items", True), list):  # As drafts before 2020 write a tuple.
        return items, part.get("additionalItems", True)
    return part.get("prefixItems", []), items
