"""Schemas as Pydantic, Zod and OpenAPI write them, followed byte by byte without a model."""

import json
import random
from itertools import permutations

import pytest
from jsonschema import Draft202012Validator, FormatChecker

from draftline.structured.schema.compiler import compile_schema
from lab.schemas import random_text

TEXT, WHOLE = {"type": "string"}, {"type": "integer"}
COLOURS = {"enum": ["red", "rose", "green"]}
ZOD_EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"
)


def pet(kind, **more):
    return {
        "type": "object",
        "properties": {"kind": {"const": kind, "default": kind}, **more},
        "required": [*more],
    }


# Each with values that must be possible to write, and values that must not be.
CASES = {
    "email with a look-ahead": (
        TEXT | {"format": "email", "pattern": ZOD_EMAIL},
        ["a.b@c.de"],
        [".a@c.de", "a..b@c.de"],
    ),
    "email with a length": (TEXT | {"format": "email", "maxLength": 9}, ["a@b.co"], ["abc", "abcde@b.co"]),
    "length and pattern": (
        TEXT | {"minLength": 1, "maxLength": 3, "pattern": "^[a-z]+$"},
        ["abc"],
        ["", "abcd", "A"],
    ),
    "decimal": (
        {"anyOf": [{"type": "number"}, TEXT | {"pattern": r"^(?!^[-+.]*$)[+-]?\d*\.?\d*$"}]},
        [1.5, "-1."],
        ["-.", "x"],
    ),
    "a digit somewhere": (TEXT | {"pattern": r"^(?=.*\d)\w{2,}$"}, ["a1"], ["ab"]),
    "multiple": ({"type": "number", "minimum": 0, "maximum": 5, "multipleOf": 0.5}, [0, 4.5], [0.3, 5.5]),
    "a branch of nothing": ({"anyOf": [{"anyOf": [{"not": {}}, TEXT]}, {"type": "null"}]}, ["a", None], [1]),
    "record": (
        {"type": "object", "propertyNames": TEXT, "additionalProperties": WHOLE},
        [{"a": 1}],
        [{"a": "b"}],
    ),
    "enum keys": ({"propertyNames": COLOURS, "additionalProperties": WHOLE}, [{"rose": 1}], [{"blue": 1}]),
    "short keys": (
        {"propertyNames": {"maxLength": 2}, "additionalProperties": WHOLE},
        [{"ab": 1}],
        [{"abc": 1}],
    ),
    "keys by pattern": (
        {"patternProperties": {"^x-": WHOLE}, "additionalProperties": False},
        [{"x-a": 1}],
        [{"a": 1}],
    ),
    "unique choices": ({"items": COLOURS, "uniqueItems": True}, [["rose", "green", "red"]], [["red", "red"]]),
    "unique numbers": (
        {"items": WHOLE | {"minimum": 1, "maximum": 3}, "uniqueItems": True},
        [[3, 1, 2]],
        [[1, 2, 1]],
    ),
    "unique and nullable": (
        {"anyOf": [{"type": "array", "items": COLOURS, "uniqueItems": True}, {"type": "null"}]},
        [["red"]],
        [["red", "red"]],
    ),
    "tags with defaults": (
        {"oneOf": [pet("cat", lives=WHOLE), pet("dog", tricks=WHOLE)]},
        [{"kind": "dog", "tricks": 1}],
        [{"kind": "dog", "lives": 1}],
    ),
    "exactly one": ({"oneOf": [TEXT | {"maxLength": 2}, TEXT | {"minLength": 1}]}, ["", "abc"], ["a"]),
    "not": (TEXT | {"not": {"enum": ["", "a"]}}, ["b"], ["", "a"]),
    "contains": ({"items": {"type": "boolean"}, "contains": {"const": True}}, [[False, True]], [[], [False]]),
    "counts": (
        {"additionalProperties": WHOLE, "minProperties": 1, "maxProperties": 2},
        [{"a": 1}],
        [{}, {"a": 1, "b": 2, "c": 3}],
    ),
    "dependency": (
        {"properties": {"a": WHOLE, "b": WHOLE}, "dependentRequired": {"b": ["a"]}},
        [{"a": 1}, {"a": 1, "b": 2}],
        [{"b": 2}],
    ),
    "if": (
        {
            "properties": {"kind": {"enum": ["n", "s"]}, "value": {"type": ["integer", "string"]}},
            "required": ["kind", "value"],
            "if": {"properties": {"kind": {"const": "n"}}},
            "then": {"properties": {"value": WHOLE}},
            "else": {"properties": {"value": TEXT}},
        },
        [{"kind": "n", "value": 1}, {"kind": "s", "value": "a"}],
        [{"kind": "n", "value": "a"}, {"kind": "s", "value": 1}],
    ),
    "anchor": ({"items": {"$ref": "#word"}, "$defs": {"a": TEXT | {"$anchor": "word"}}}, [["é天"]], [[1]]),
    "tiny bounds": ({"type": "number", "minimum": 1e-15, "maximum": 1e-14}, [], [0, 1]),
    "long ids": (
        {"enum": [2**53 + 1, 1234567890123456789, 7]},
        [2**53 + 1, 1234567890123456789, 7],
        [2**53, 8],
    ),
    "long bounds": (WHOLE | {"minimum": 2**60 + 1, "maximum": 2**61 - 1}, [2**60 + 10**6], [2**60, 2**61]),
    "one key or the other": (
        {"properties": {"a": WHOLE, "b": WHOLE}, "oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": 1}, {"b": 1}],
        [{}, {"a": 1, "b": 1}],
    ),
    "one of two formats": (
        {"oneOf": [TEXT | {"format": "date"}, TEXT | {"format": "uuid"}]},
        ["2020-01-31"],
        ["x"],
    ),
    "any case": (TEXT | {"pattern": "(?i)^yes$"}, ["yes", "YES"], ["no"]),
    "possessive": (TEXT | {"pattern": "^(?>a|b)c++$"}, ["acc"], ["c", "a"]),
    "a tree of optional keys": (
        {
            "properties": {
                "b": {"items": {"$ref": "#"}, "maxItems": 2},
                'a"é': WHOLE,
                "$ref": {"enum": [{"$ref": "x"}]},
            }
        },
        [{}, {'a"é': 1, "b": [{"$ref": {"$ref": "x"}, "b": []}, {}]}],
        [{"b": [{}, {}, {}]}, {"b": [1]}],
    ),
    "optional keys in a tuple": (
        {"prefixItems": [WHOLE, {"properties": {"a": WHOLE, "b": TEXT}}], "items": TEXT, "minItems": 3},
        [[1, {"b": "", "a": 2}, "c", "d"]],
        [[1, {}], [1, {}, 2]],
    ),
    "huge bounds": ({"type": "number", "minimum": 5e-324, "maximum": 1.7e308}, [1, 0.5], [0, -1]),
}
# A plain validator does not understand these, or lets more through.
OTHERS = {
    "nullable": (TEXT | {"nullable": True}, ["a", None], [1]),
    "nullable enum": (COLOURS | {"nullable": True}, ["red", None], ["blue"]),
    "nullable in components": (
        {"$ref": "#/components/a", "components": {"a": {"items": TEXT | {"nullable": True}}}},
        [["a", None]],
        [[1]],
    ),
    "any letter in keys": (
        {"patternProperties": {r"^\p{L}+$": WHOLE}, "additionalProperties": False, "minProperties": 1},
        [{"é": 1}],
        [{}, {"1": 1}],
    ),
    "a version that is no address": (WHOLE | {"$schema": "http://["}, [1], ["a"]),
    "references that double at each level": (
        {
            "$ref": "#/$defs/0",
            "$defs": {str(at): {"allOf": [{"$ref": f"#/$defs/{at + 1}"} for _ in "ab"]} for at in range(40)}
            | {"40": WHOLE},
        },
        [1],
        ["a"],
    ),
    "draft 4's bounds": (WHOLE | {"minimum": 1, "exclusiveMinimum": True, "maximum": 2}, [2], [1, 3]),
    "draft 4's tuple": ({"items": [TEXT, WHOLE], "additionalItems": False}, [["a", 1]], [["a"], ["a", 1, 2]]),
    "a const beside an enum": ({"const": 1, "enum": [1, 2]}, [1], [2, True]),
    "a set of a Pydantic enum": (
        {"items": {"$ref": "#/$defs/a"}, "uniqueItems": True, "$defs": {"a": COLOURS}},
        [["red", "rose"]],
        [["red", "red"]],
    ),
    "a union of intersections": (
        {"oneOf": [{"allOf": [pet(kind), {"required": ["kind"]}]} for kind in ("cat", "dog")]},
        [{"kind": "dog"}],
        [{}],
    ),
    "a back-reference": (TEXT | {"pattern": r"^([ab])-\1$"}, ["a-a"], ["a-b"]),
    "a word boundary": (TEXT | {"pattern": r"\bab"}, ["c ab"], ["cab"]),
    "an anchor inside": (TEXT | {"pattern": "^(a($|/))*$"}, ["a/a"], ["aa", "b"]),
    "anchors around alternatives": (TEXT | {"pattern": "^red|green$"}, ["red", "green"], ["reds"]),
    "JavaScript's syntax": (
        TEXT | {"pattern": r"^(?<a>[\w-.][[&&]\<{\u{1F600})(?!b)$"},
        ["-[<{😀", ".&<{😀"],
        ["-a<{😀"],
    ),
    "no unevaluated keys": ({"type": "object", "unevaluatedProperties": False}, [{}], [{"a": 1}]),
    "json_object": ({"type": "json_object"}, [{}, {"a": [1]}], [[], 1]),
    "any letter": (TEXT | {"pattern": r"^\p{L}+$"}, ["é天"], ["1"]),
    "cents": ({"type": "number", "multipleOf": 0.01, "not": {"const": 1}}, [19.99], [0.001]),
    "only named properties": ({"properties": {"a": WHOLE}}, [{"a": 1}], [{"b": 1}]),
    "a key that Lark cannot spell": ({"properties": {"\x7f": WHOLE, "b": WHOLE}}, [{"b": 1}], [{"c": 1}]),
    "an endless number": (WHOLE, [10**19], [10**21]),
    "digits in a string": (TEXT, ["1" * 40], []),
    "a large enum": ({"enum": [f"item {at}" for at in range(10_000)]}, ["item 9999"], ["item 10000"]),
    "many optional properties": (
        {"properties": {f"p{at}": WHOLE for at in range(1000)}},
        [{"p3": 1, "p999": 2}],
        [{"q": 1}],
    ),
    "a hundred levels": (
        json.loads(
            '{"type": "object", "required": ["a"], "properties": {"a": ' * 100 + '{"const": 1}' + "}}" * 100
        ),
        [json.loads('{"a": ' * 100 + "1" + "}" * 100)],
        [{"a": 1}],
    ),
    "a pattern that backtracks": (
        TEXT | {"pattern": r"^(\w*\s*){0,200}$"},
        ["some words " * 30],
        ["some words!"],
    ),
}


def start_of(schema):
    return compile_schema(json.dumps(schema), "The schema").start()


def can_write(schema, text):
    state = start_of(schema)
    for symbol in text.encode().decode("latin-1"):
        state = state and state.after(symbol)
    return bool(state and state.is_complete)


@pytest.mark.parametrize("name", CASES | OTHERS)
def test_valid_values_can_be_written_and_others_cannot(name):
    schema, valid, invalid = (CASES | OTHERS)[name]
    written = [
        value for value in (*valid, *invalid) if can_write(schema, json.dumps(value, ensure_ascii=False))
    ]
    assert written == valid


@pytest.mark.parametrize("name", CASES)
def test_a_random_writer_always_ends_with_a_valid_value(name):
    schema = CASES[name][0]
    for seed in range(15):
        end = random_text(start_of(schema), random.Random(seed))
        assert end.is_complete, end.text
        Draft202012Validator(schema, format_checker=FormatChecker()).validate(json.loads(end.text))


def test_white_space_is_bounded():
    fits = [
        can_write({"type": "array"}, f"[{space}1]")
        for space in ("", " ", "\n    ", "  ", "\n\n", "\n" + " " * 21)
    ]
    assert fits == [True, True, True, False, False, False]


def test_any_character_may_be_escaped():
    assert can_write(TEXT, json.dumps("é天"))


@pytest.mark.parametrize("is_tool", [False, True])
def test_keys_come_in_any_order_and_once_but_an_answers_required_ones_in_the_schemas(is_tool):
    inner = {"properties": dict.fromkeys("abcd", WHOLE), "required": ["b", "d"]}
    schema = {"properties": {"all": {"items": inner}}, "required": ["all"]}
    start = compile_schema(json.dumps(schema), "The schema", is_object=is_tool).start()
    for keys in {one for size in range(5) for one in permutations("aabcd", size)}:
        pairs = ", ".join(f'"{key}": 1' for key in keys)
        end = start.after(f'{{"all": [{{{pairs}}}]}}')
        is_valid = {"b", "d"} <= {*keys} and len({*keys}) == len(keys)
        assert bool(end and end.is_complete) == (is_valid and (is_tool or keys.index("b") < keys.index("d")))
    assert not start.after('{"all": [{"b": 1, "c": 1, "a": 1, "d": 1,')
