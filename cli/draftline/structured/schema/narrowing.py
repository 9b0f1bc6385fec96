"""Rewrites a JSON Schema in the keywords that llguidance enforces.

`allOf` is merged away and unions are multiplied out, as llguidance cannot merge schemas that refer to
themselves. The result is narrower than the original where that helps a model: an object gets only the
properties that are named. It is wider where no grammar can express a keyword, and then `needs_guard` is set.
"""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache, reduce
from typing import Any

from draftline.structured.matcher import UnsupportedError
from draftline.structured.schema.document import ANYTHING, KEYWORDS, MOST_PARTS, NOTHING, Schema
from draftline.structured.schema.guard import Validator, hashable, is_long_integer
from draftline.structured.schema.matching import is_possible
from draftline.structured.schema.patterns import FORMATS, for_llguidance, matches

Narrowed = dict[str, Any] | bool
"""A schema for llguidance. It is False if no value satisfies it."""
_Parts = Sequence[Schema]
"""Schemas that must all hold."""

_ENDLESS = 100_000
"""A larger limit on a length is lowered to this."""
_LARGEST, _PLACES = 9 * 10**18, 10**18
"""llguidance works bounds out in 64 bits."""
_MOST_DEPENDENCIES = 4
"""How many of an object's dependencies become unions. Each doubles its branches. The guard gets the rest."""
_GUARDED = {
    *("not", "if", "oneOf", "contains", "uniqueItems", "propertyNames", "minProperties", "maxProperties"),
    *("dependentSchemas", "unevaluatedItems", "unevaluatedProperties"),
}
_MOST_KEY_PATTERNS = 100
"""llguidance compares each with every other."""


class Narrowing:
    def __init__(self) -> None:
        self.needs_guard = self.has_long_integers = False
        self.definitions: dict[str, Narrowed] = {}
        self.path = "$"
        """Where the part in hand is, for an error."""
        self._known: dict[object, Narrowed] = {}
        self._with_all_of = cache(self._with_all_of)  # type: ignore[method-assign]

    def value(self, given: Iterable[Schema], taken: frozenset[tuple[Schema, str]] = frozenset()) -> Narrowed:
        """Returns a reference into `definitions`. `taken` has the unions whose branch is chosen already."""
        parts = self._merged(given)
        if (key := (frozenset(parts), taken)) in self._known:
            return self._known[key]
        if len(self._known) >= MOST_PARTS:
            raise UnsupportedError(
                f"it has more than {MOST_PARTS:,} parts once its unions are multiplied out"
            )
        name = f"v{len(self._known)}"
        self._known[key] = {"$ref": f"#/$defs/{name}"}  # For any value inside that refers back to this one.
        self.needs_guard |= any(_restricts(word, part[word]) for part in parts for word in _GUARDED & {*part})
        options = [option for option in self._options(parts, taken) if option]
        self.definitions[name] = options[0] if len(options) == 1 else bool(options) and {"anyOf": options}
        if not options:
            self._known[key] = False
        return self._known[key]

    def _merged(self, given: Iterable[Schema]) -> _Parts:
        found = dict.fromkeys(part for schema in given for part in self._with_all_of(schema))
        return [part for part in found if part.keys() - {"allOf"}]

    def _with_all_of(self, schema: Schema) -> _Parts:
        return [schema, *self._merged([*schema.get("allOf", ()), *_implications(schema)])]

    def _options(self, parts: _Parts, taken: frozenset[tuple[Schema, str]]) -> list[Narrowed]:
        self.path = parts[0].path if parts else self.path
        if not (types := _types(parts)):
            return []
        if (values := _listed(parts)) is not None:
            exact = [value for value in values if not is_long_integer(value)]
            self.has_long_integers |= (has_long := len(exact) < len(values))
            return [bool(exact) and {"enum": exact}, has_long and {"type": "integer"}]
        for part in parts:
            for keyword in ("anyOf", "oneOf"):
                if keyword in part and (part, keyword) not in taken:
                    return [self.value([*parts, one], taken | {(part, keyword)}) for one in part[keyword]]
        return [self._of_type(kind, parts) for kind in types]

    def _of_type(self, kind: str, parts: _Parts) -> Narrowed:
        match kind:
            case "object":
                return self._object(parts)
            case "array":
                return self._array(parts)
            case "string":
                return self._string(parts)
            case "number" | "integer":
                return _number(parts, kind)
        return {"type": kind}

    def _pattern(self, pattern: str) -> str:
        rewritten, is_exact = for_llguidance(pattern)
        self.needs_guard |= not is_exact
        return rewritten

    def _string(self, parts: _Parts) -> Narrowed:
        """By the standard a format only describes, so it yields to a pattern or length that rules it out."""
        patterns = [{"pattern": self._pattern(one)} for one in _every(parts, "pattern")]
        formats = [FORMATS[name] for name in _every(parts, "format") if name in FORMATS]
        plain = {"type": "string", **_counts(parts, "Length")}
        choices = (plain | ({"allOf": rules} if rules else {}) for rules in (patterns + formats, patterns))
        return next(filter(is_possible, choices), False)

    def _object(self, parts: _Parts) -> Narrowed:
        required = dict.fromkeys(name for names in _every(parts, "required") for name in names)
        keys = self._merged(_every(parts, "propertyNames"))
        listed_keys = _listed(keys)
        named = [name for own in _every(parts, "properties") for name in own]
        names = dict.fromkeys(
            [*named, *(key for key in listed_keys or () if isinstance(key, str)), *required]
        )
        properties = {}
        for name in names:
            properties[name] = self.value(one for part in parts for one in _of_property(part, name))
            if name in required and not properties[name]:
                return False
        schema = {"type": "object", "properties": properties, "required": [*required]}
        if listed_keys is not None or not _types(keys):
            return schema | {"additionalProperties": False}
        return schema | self._unnamed_properties(parts, keys, properties)

    def _unnamed_properties(self, parts: _Parts, keys: _Parts, named: dict[str, Narrowed]) -> dict[str, Any]:
        patterns = dict.fromkeys(one for own in _every(parts, "patternProperties") for one in own)
        others = [part.get("additionalProperties", ANYTHING) for part in parts]
        if len(patterns) > _MOST_KEY_PATTERNS:
            raise UnsupportedError(f"an object has more than {_MOST_KEY_PATTERNS} patternProperties")
        self.needs_guard |= len(patterns) > 1
        by_pattern: dict[str, Narrowed] = {}
        for pattern in patterns:
            own = [part.get("patternProperties", {}).get(pattern) for part in parts]
            value = self.value(other if one is None else one for one, other in zip(own, others, strict=True))
            by_pattern.setdefault(self._pattern(pattern), value)
        by_pattern = {pattern: by_pattern[pattern] for pattern in _disjoint([*by_pattern])}

        is_needed = _counts(parts, "Properties").get("minProperties", 0) > len(named) and not patterns
        is_described = any(named.values()) or patterns
        other = (any(others) or is_needed or not is_described) and self.value(others)
        if other and not patterns and (key_pattern := _key_pattern(keys)):
            by_pattern, other = {self._pattern(key_pattern): other}, False
        return {"patternProperties": by_pattern, "additionalProperties": other}

    def _array(self, parts: _Parts) -> Narrowed:
        limits, rests = _counts(parts, "Items"), [part.get("items", ANYTHING) for part in parts]
        fewest, most = limits.get("minItems", 0), limits.get("maxItems", math.inf)
        tuples = [part.get("prefixItems", []) for part in parts]
        leading: list[Narrowed] = []
        for at in range(max(map(len, tuples), default=0)):
            value = self.value(
                own[at] if at < len(own) else rest for own, rest in zip(tuples, rests, strict=True)
            )
            if not value or at == most:
                most = at
                break
            leading.append(value)
        # A tuple is written whole, and gets further items only if they are described or needed.
        if leading and fewest <= len(leading) and all(rest is ANYTHING for rest in rests):
            rests = [NOTHING]
        if not (rest := self.value(rests)):
            most = len(leading)
        elif any(_every(parts, "uniqueItems")):
            most = min(most, len(leading) + _distinct(self._merged(rests)))
        if most < fewest:
            return False
        if fewest > _ENDLESS:
            raise UnsupportedError(f"it needs more than {_ENDLESS:,} items")
        schema = {
            "type": "array",
            "prefixItems": leading,
            "items": rest,
            "minItems": max(fewest, len(leading)),
        }
        return schema if most == math.inf else schema | {"maxItems": min(most, _ENDLESS)}


def _restricts(keyword: str, value: Any) -> bool:
    """Zod gives every record `propertyNames` that allow any string, which is not worth a guard."""
    return value is not False and not (keyword == "propertyNames" and {**value} == {"type": "string"})


def _every(parts: _Parts, keyword: str) -> list[Any]:
    return [part[keyword] for part in parts if keyword in part]


def _types(parts: _Parts) -> list[str]:
    """Returns the types that all the parts allow. Where none has a `type`, their keywords imply one."""
    if not (typed := _every(parts, "type")):
        used = {keyword for part in parts for keyword in part}
        return [kind for kind, own in KEYWORDS.items() if not used.isdisjoint(own)] or [*KEYWORDS]
    allowed = [*KEYWORDS, "integer"]
    for given in typed:
        kinds = [given] if isinstance(given, str) else given
        allowed = [kind for kind in allowed if kind in kinds or (kind == "integer" and "number" in kinds)]
    return [kind for kind in allowed if kind != "integer" or "number" not in allowed]


def _listed(parts: _Parts) -> list[object] | None:
    """Returns the values of an `enum` that satisfy all the rest, or None if there is no `enum`."""
    if not (lists := [{hashable(value): value for value in values} for values in _every(parts, "enum")]):
        return None
    rest = [Validator({word: part[word] for word in part.keys() - {"enum", "allOf"}}) for part in parts]
    return [
        value
        for key, value in lists[0].items()
        if all(key in others for others in lists) and all(one.is_valid(value) for one in rest)
    ]


def _distinct(parts: _Parts) -> float:
    """Returns how many different values there are, or infinity if that is not easy to tell."""
    if (values := _listed(parts)) is not None:
        return len(values)
    lows, highs = _every(parts, "minimum"), _every(parts, "maximum")
    if _types(parts) == ["integer"] and lows and highs:
        return int(min(highs) - max(lows)) + 1
    return 2 if _types(parts) == ["boolean"] else math.inf


def _counts(parts: _Parts, of_what: str) -> dict[str, int]:
    """Returns the tightest limits. For `"Length"`, these are `minLength` and `maxLength`."""
    found = {}
    if fewest := max(_every(parts, f"min{of_what}"), default=0):
        found[f"min{of_what}"] = int(fewest)
    if limits := _every(parts, f"max{of_what}"):
        found[f"max{of_what}"] = int(min(*limits, max(_ENDLESS, fewest)))
    return found


def _number(parts: _Parts, kind: str) -> Narrowed:
    schema: dict[str, Any] = {"type": kind}
    for sign, closed, open_ in ((1, "minimum", "exclusiveMinimum"), (-1, "maximum", "exclusiveMaximum")):
        if bounds := [(sign * one, word == open_) for word in (closed, open_) for one in _every(parts, word)]:
            bound, left_out = max(bounds)
            if bound > _LARGEST:
                return {"const": sign * (math.floor(bound) + left_out)}
            if 0 < abs(bound) < 1 / _PLACES:  # Such as the least positive float.
                bound = math.ceil(bound * _PLACES) / _PLACES
            if is_long_integer(bound):  # The next float on the inner side is safe however it is rounded.
                bound = int(math.nextafter(max(bound, -_LARGEST), math.inf))
            schema[open_ if left_out else closed] = sign * max(bound, -_LARGEST)
    if steps := _every(parts, "multipleOf"):
        schema["allOf"] = [{"multipleOf": step} for step in steps]
    return is_possible(schema) and schema


def _implications(schema: Schema) -> list[Schema]:
    """Returns what follows from keywords that the guard checks, so that a reply seldom runs into it."""

    def either(*branches: Schema) -> Schema:
        return Schema(anyOf=[*branches])

    def without(name: str) -> Schema:
        return Schema(properties={name: NOTHING})

    found = [
        either(without(name), Schema(required=[name], allOf=[then]))
        for name, then in [*schema.get("dependentSchemas", {}).items()][:_MOST_DEPENDENCIES]
    ]
    if "not" in schema and schema["not"].keys() <= {"required"}:
        found.append(either(*map(without, schema["not"].get("required", ()))))
    if "if" in schema and "then" in schema:
        found.append(either(Schema(allOf=[schema["if"], schema["then"]]), schema.get("else", ANYTHING)))
    branches = schema.get("oneOf", ())
    if 1 < len(branches) <= _MOST_DEPENDENCIES and all(one.keys() == {"required"} for one in branches):
        alone = [
            [other if other is one else Schema({"not": other}) for other in branches] for one in branches
        ]
        found.append(either(*(Schema(allOf=parts) for parts in alone)))
    return found


def _of_property(part: Schema, name: str) -> list[Schema]:
    found = [own for pattern, own in part.get("patternProperties", {}).items() if matches(pattern, name)]
    if name in part.get("properties", {}):
        found.insert(0, part["properties"][name])
    return found or [part.get("additionalProperties", ANYTHING)]


def _key_pattern(keys: _Parts) -> str:
    """Returns a pattern for what `propertyNames` asks of a key, or "" if it asks for no pattern or length."""
    lengths = _counts(keys, "Length")
    by_length = rf"^[\s\S]{{{lengths.get('minLength', 0)},{lengths.get('maxLength', '')}}}$"
    return next(iter(_every(keys, "pattern")), by_length if lengths else "")


def _disjoint(patterns: list[str]) -> list[str]:
    """llguidance refuses patterns for keys that overlap. Of those, the first one stays."""

    def are_disjoint(some: list[str]) -> bool:
        with suppress(UnsupportedError):
            return is_possible({"type": "object", "patternProperties": dict.fromkeys(some, True)})
        return False

    if not patterns or are_disjoint(patterns):
        return patterns
    return reduce(lambda kept, one: [*kept, one] if are_disjoint([*kept, one]) else kept, patterns, [])
