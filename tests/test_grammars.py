"""`--grammar` and `--json-schema` on tiny random models, which would write anything that they were let."""

import json
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft7Validator, Draft202012Validator, FormatChecker

from draftline import InputError, RunError
from draftline.text.schema.convert import to_grammar
from tests.rigs.process import assert_refused, draftline
from tests.rigs.tiny import IM_END

WILD = {"temperature": 3, "top_k": 0, "top_p": 1, "min_p": 0, "max_tokens": 700}
WORD = {"type": "string", "minLength": 2, "maxLength": 5}
PERSON = {
    "type": "object",
    "properties": {
        "name": WORD,
        "age": {"type": "integer", "minimum": 18, "exclusiveMaximum": 120},
        'the "é" \\ tag': {"enum": ["a\nb", 3, None, {"x": [1]}]},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/pet"}, "minItems": 1, "maxItems": 2},
    },
    "required": ["age", "pets"],
    "additionalProperties": False,
    "$defs": {"pet": {"anyOf": [WORD, {"type": "null"}, {"type": "number", "minimum": -0.5, "maximum": 2}]}},
}


def tagged(tag):
    return {"type": "object", "properties": {"kind": {"const": tag}}, "required": ["kind"]}


SCHEMAS = [
    {},
    {"type": ["boolean", "number"]},
    {"type": "string", "enum": ["a", 1]},
    {"type": "object", "additionalProperties": {"type": "integer", "minimum": 5}},
    {"required": ["a"], "additionalProperties": WORD},
    {"prefixItems": [WORD, {"type": "null"}], "minItems": 3, "maxItems": 4, "items": {"type": "boolean"}},
    {"type": "array", "maxItems": 0},
    {
        "properties": {"next": {"anyOf": [{"$ref": "#"}, {"type": "null"}]}, "never": False},
        "required": ["next"],
    },
    {
        "allOf": [
            {"properties": {"a": {"minimum": 3}}, "required": ["a"]},
            {"properties": {"a": {"maximum": 4}}},
        ]
    },
    {"oneOf": [tagged("cat"), tagged("dog"), {"type": "string", "maxLength": 0}]},
    {"type": "string", "pattern": r'^[^\W\d]{2}-(\d+|"\\)\s?\S.$'},
    {"type": "string", "pattern": r"^a$|^b\n$"},
    {"type": "string", "pattern": "[a-m]+"},
    *({"type": "string", "format": form} for form in ("date", "uuid", "email")),
]


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.txt"
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return path

    return save


def accepts(engine, gbnf, text):
    state = engine._runtime._grammars.start(gbnf, "The grammar")
    for token in [*text.encode(), IM_END]:
        state = state and state.after(token)
    return state is not None


def test_fifty_seeds_validate_and_drafting_changes_none(engine, saved):
    options, accepted = {"json_schema": saved(PERSON), "temperature": 1.5, "max_tokens": 400}, 0
    for seed in range(50):
        reply = engine.generate("Hi", seed=seed, strategy=("auto", "fixed")[seed % 2], **options)
        assert reply.tokens == engine.generate("Hi", seed=seed, strategy="off", **options).tokens
        Draft202012Validator(PERSON).validate(json.loads(reply.text))
        accepted += reply.accepted
    assert accepted > 500


@pytest.mark.parametrize("rule", [{"accept": "rejection"}, {"accept": "lenient", "lenience": 1}], ids=str)
@pytest.mark.parametrize("strategy", ["auto", "fixed"])
def test_the_other_rules_keep_to_the_schema_too(engine, saved, strategy, rule):
    for seed in range(5):
        reply = engine.generate("Hi", json_schema=saved(PERSON), seed=seed, strategy=strategy, **rule)
        Draft202012Validator(PERSON).validate(json.loads(reply.text))


@pytest.mark.parametrize("strategy", ["auto", "fixed"])
def test_a_draft_that_ignores_the_grammar_cannot_break_it(engine, saved, monkeypatch, strategy):
    options = {"json_schema": saved(PERSON), "seed": 1}
    expected = engine.generate("Hi", strategy="off", **options)
    monkeypatch.setattr("draftline.decoding.constraint.Constraint.allows", _only_when_committed())
    reply = engine.generate("Hi", strategy=strategy, **options)
    assert (reply.tokens, reply.drafted > reply.accepted) == (expected.tokens, True)


def _only_when_committed():
    from draftline.decoding.constraint import Constraint

    allows = Constraint.allows
    return lambda self, recent, position, tokens: (
        allows(self, recent, position, tokens) if isinstance(recent, list) else np.ones(len(tokens), bool)
    )


@pytest.mark.parametrize("schema", SCHEMAS, ids=json.dumps)
def test_whatever_is_completed_validates(engine, saved, schema):
    replies = [
        engine.generate("Hi", json_schema=saved(schema), seed=seed, strategy="off", **WILD)
        for seed in range(8)
    ]
    completed = [json.loads(reply.text) for reply in replies if reply.finish_reason == "stop"]
    assert completed
    for value in completed:
        Draft202012Validator(schema, format_checker=FormatChecker()).validate(value)


@given(
    st.decimals(-1200, 1200, places=2),
    st.decimals(0, 1200, places=1),
    st.sampled_from(["minimum", "exclusiveMinimum"]),
    st.sampled_from(["maximum", "exclusiveMaximum"]),
    st.sampled_from(["integer", "number"]),
)
def test_a_range_has_exactly_the_numbers_in_it(engine, low, span, lower, upper, kind):
    high = low + span + 2
    schema = {"type": kind, lower: float(low), upper: float(high)}
    gbnf = to_grammar(json.dumps(schema), "The schema")
    near = [f"{edge + step / type(low)(100):f}" for edge in (low, high) for step in (-1, 0, 1)]
    whole = [str(int(edge) + step) for edge in (low, high, 0, 99, -100) for step in (-1, 0, 1)]
    for text in whole + near * (kind == "number"):
        assert accepts(engine, gbnf, text) == Draft7Validator(schema).is_valid(json.loads(text)), text


def test_a_long_limit_is_a_limit(engine):
    gbnf = to_grammar('{"type": "string", "minLength": 1001, "maxLength": 3500}', "The schema")
    fits = [accepts(engine, gbnf, f'"{"a" * length}"') for length in (1000, 1001, 2001, 3500, 3501)]
    assert fits == [False, True, True, True, False]


def test_a_grammar_gives_only_its_text_and_never_broken_characters(engine, saved):
    grammar = saved('root ::= ("yes" | "天") " " [^a]{8}\r\n')
    for seed in range(20):
        text = engine.generate("Hi", grammar=grammar, seed=seed, **WILD).text
        assert re.fullmatch("(yes|天) [^a\ufffd]{8}", text)


def test_a_dead_end_is_an_error_and_the_engine_goes_on(engine, saved):
    with pytest.raises(RunError, match="no token for"):
        engine.generate("Hi", grammar=saved(r'root ::= "abc\x00"'))
    assert engine.generate("Hi", grammar=saved('root ::= "abc"')).text == "abc"


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ('{"type": "object",}', "not valid JSON.*line 1"),
        ({"name": "string", "age": "integer"}, "no keyword"),
        ({"name": "x", "schema": {"not": {}}}, "it has not"),
        ({"pattern": r"\p{L}"}, "syntax"),
        ("[]", "a schema is an object"),
        ({"type": "text"}, r"not a valid schema \(at \$.type"),
        ({"properties": {"a": {"multipleOf": 2}}}, r"at \$.a, as it has multipleOf"),
        ({"$ref": "https://example.invalid/s.json"}, "not a path within the file"),
        ({"$ref": "#/$defs/absent"}, "leads to no schema"),
        ({"$ref": "#"}, "defined as itself"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "anyOf would do"),
        ({"type": "integer", "minimum": 0.2, "maximum": 0.8}, "no value"),
        ({"pattern": "(?=a)"}, "look-around"),
        ({"$ref": "#/x", "x": {"properties": 3}}, "malformed"),
    ],
    ids=str,
)
def test_what_cannot_be_enforced_is_refused_by_name(engine, saved, schema, words):
    with pytest.raises(InputError, match=words):
        engine.generate("Hi", json_schema=saved(schema))


@pytest.mark.parametrize(
    ("grammar", "word"),
    [
        ('root ::= "a', "unexpected end"),
        ("root ::= absent", "absent"),
        ('start ::= "a"', "root"),
        ('root ::= root "a"', "left recursion"),
        ("root ::= " + "(" * 100_000, "depth"),
        ('{"type": "string"}', "--json-schema"),
        (" ", "empty"),
    ],
    ids=range(7),
)
def test_a_malformed_grammar_gets_one_sentence(main_gguf, saved, grammar, word):
    assert_refused(draftline("run", "Hi", "-m", main_gguf, "--grammar", saved(grammar)), word)
