"""`--grammar` and `--json-schema` on tiny random models, which would write anything that they were let."""

import json
import os
import re
from typing import Literal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jsonschema import Draft7Validator, Draft202012Validator, FormatChecker
from pydantic import BaseModel, Field

from draftline import Engine, InputError, RunError
from draftline.structured.schema.compiler import compile_schema
from tests.rigs.clocks import counted_clock
from tests.rigs.process import assert_refused, draftline
from tests.rigs.tiny import IM_END, IM_START

WILD = {"temperature": 3, "top_k": 0, "top_p": 1, "min_p": 0, "max_tokens": 700}
HASTY = {"logit_bias": dict.fromkeys(b'"]},@.', 7)}
"""A random model that favours what ends a value writes dozens of tokens, and not hundreds."""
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
def engine(main_gguf, draft_gguf, kernels):
    """A second thread would only spin while the masks are worked out."""
    with Engine(model=main_gguf, draft=draft_gguf, ctx_size=1024, threads=1) as engine:
        yield engine


@pytest.fixture
def saved(tmp_path):
    def save(content):
        path = tmp_path / f"{len(list(tmp_path.iterdir()))}.txt"
        path.write_text(content if isinstance(content, str) else json.dumps(content))
        return path

    return save


def accepts(schema, text):
    state = compile_schema(json.dumps(schema), "The schema").start()
    for symbol in text.encode().decode("latin-1"):
        state = state and state.after(symbol)
    return bool(state and state.is_complete)


def test_many_seeds_validate_and_drafting_changes_none(engine, saved):
    options, accepted = {"json_schema": saved(PERSON), "temperature": 1.5, "max_tokens": 400}, 0
    for seed in range(10):
        reply = engine.generate("Hi", seed=seed, strategy=("auto", "fixed")[seed % 2], **options)
        assert reply.tokens == engine.generate("Hi", seed=seed, strategy="off", **options).tokens
        Draft202012Validator(PERSON).validate(json.loads(reply.text))
        accepted += reply.accepted
    assert accepted > 100


@pytest.mark.parametrize("rule", [{"accept": "rejection"}, {"accept": "lenient", "lenience": 1}], ids=str)
@pytest.mark.parametrize("strategy", ["auto", "fixed"])
def test_the_other_rules_keep_to_the_schema_too(engine, saved, strategy, rule):
    for seed in range(2):
        reply = engine.generate("Hi", json_schema=saved(PERSON), seed=seed, strategy=strategy, **rule)
        Draft202012Validator(PERSON).validate(json.loads(reply.text))


@pytest.mark.parametrize("strategy", ["auto", "fixed"])
def test_a_draft_that_ignores_the_grammar_cannot_break_it(engine, saved, monkeypatch, strategy):
    options = {"json_schema": saved(PERSON), "seed": 1}
    expected = engine.generate("Hi", strategy="off", **options)
    monkeypatch.setattr("draftline.decoding.constraint.Constraint.allows", _only_when_committed())
    counted_clock(engine, lambda width: 1 + width / 10)
    reply = engine.generate("Hi", strategy=strategy, **options)
    assert (reply.tokens, reply.drafted > reply.accepted) == (expected.tokens, True)


def _only_when_committed():
    from draftline.decoding.constraint import Constraint

    allows = Constraint.allows
    return lambda self, recent, position, tokens: (
        allows(self, recent, position, tokens) if isinstance(recent, list) else np.ones(len(tokens), bool)
    )


@pytest.mark.parametrize("schema", SCHEMAS, ids=json.dumps)
def test_whatever_is_completed_validates(engine, schema):
    for seed in range(4):
        reply = engine.generate("Hi", json_schema=schema, seed=seed, strategy="off", **WILD, **HASTY)
        Draft202012Validator(schema, format_checker=FormatChecker()).validate(json.loads(reply.text))


@given(
    st.decimals(-1200, 1200, places=2),
    st.decimals(0, 1200, places=1),
    st.sampled_from(["minimum", "exclusiveMinimum"]),
    st.sampled_from(["maximum", "exclusiveMaximum"]),
    st.sampled_from(["integer", "number"]),
)
def test_a_range_has_exactly_the_numbers_in_it(low, span, lower, upper, kind):
    high = low + span + 2
    schema = {"type": kind, lower: float(low), upper: float(high)}
    near = [f"{edge + step / type(low)(100):f}" for edge in (low, high) for step in (-1, 0, 1)]
    whole = [str(int(edge) + step) for edge in (low, high, 0, 99, -100) for step in (-1, 0, 1)]
    for text in whole + near * (kind == "number"):
        assert accepts(schema, text) == Draft7Validator(schema).is_valid(json.loads(text)), text


def test_a_long_limit_is_a_limit():
    schema = {"type": "string", "minLength": 1001, "maxLength": 3500}
    fits = [accepts(schema, f'"{"a" * length}"') for length in (1000, 1001, 2001, 3500, 3501)]
    assert fits == [False, True, True, True, False]


def test_a_grammar_gives_only_its_text_and_never_broken_characters(engine, saved):
    grammar = saved('root ::= ("yes" | "天") " " [^a]{8}\r\n')
    for seed in range(10):
        text = engine.generate("Hi", grammar=grammar, seed=seed, **WILD).text
        assert re.fullmatch("(yes|天) [^a\ufffd]{8}", text)


def test_a_long_chain_of_rules_does_not_overflow_the_stack(engine):
    chain = "".join(f'r{at} ::= "a" r{at + 1}\n' for at in range(9900))
    assert engine.generate("Hi", grammar=f'root ::= r0\n{chain}r9900 ::= "a"', max_tokens=3).text == "aaa"


def test_a_grammar_that_gets_too_slow_fails_its_own_request_alone(engine, monkeypatch):
    monkeypatch.setattr("draftline.structured.matcher._USUAL_SECONDS", -0.1)  # Every check counts as slow.
    slow, other = engine.submit("Hi", grammar='root ::= "abc"'), engine.submit("Hi", max_tokens=9)
    with pytest.raises(RunError, match="too ambiguous"):
        slow.result()
    assert other.result().generated_tokens == 9


def test_a_dead_end_is_an_error_and_the_engine_goes_on(engine, saved):
    with pytest.raises(RunError, match="no token for"):
        engine.generate("Hi", grammar=saved(r'root ::= "abc\x00"'))
    assert engine.generate("Hi", grammar=saved('root ::= "abc"')).text == "abc"


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        ('{"type": "object",}', "not valid JSON.*line 1"),
        ({"name": "string", "age": "integer"}, "no keyword"),
        ({"name": "x", "schema": {"not": {}}}, "no value"),
        ({"properties": {"a": {"pattern": "(a"}}}, r"at \$.properties.a, .*\(a is not a regular expression"),
        ("[]", "a schema is an object"),
        ({"type": "text"}, r"not a valid schema \(at \$.type"),
        ('{"items":' * 200 + "{}" + "}" * 200, "more than 120 levels"),
        ("[" * 100_000, "more than 120 levels"),
        ({"$ref": "https://example.invalid/s.json"}, "not a path within the file"),
        ({"$ref": "#/$defs/absent"}, "leads to no schema"),
        ({"$ref": "#"}, "defined as itself"),
        ({"type": "integer", "minimum": 0.2, "maximum": 0.8}, "no value"),
        ({"$ref": "#/x", "x": {"properties": 3}}, "at #/x.properties, it must be an object"),
        ({"properties": {f"p{at}": {} for at in range(25_000)}}, "more than 20,000 parts"),
        ({"patternProperties": {f"^k{at}_": {} for at in range(101)}}, "more than 100 patternProperties"),
        ({"pattern": "(?=a)((a{999}){999}){999}"}, "repeats to more than"),
    ],
    ids=lambda value: str(value)[:60],
)
def test_what_cannot_be_enforced_is_refused_by_name(engine, saved, schema, words):
    with pytest.raises(InputError, match=words):
        engine.generate("Hi", json_schema=saved(schema))


@pytest.mark.parametrize(
    ("grammar", "word"),
    [
        ('root ::= "a', "line 1: a string has no end"),
        ('root ::= (\n"\\q")', "line 2: a string has no end, or an unknown escape"),
        ("root ::= [a", "line 1: a character class"),
        ("root ::= a\n\na ::= not_there", "line 3: no rule is named not_there"),
        ('root ::= a\n# A comment.\na = "x"\nb ::= "y"', "line 3: expecting a rule's name and ::="),
        ('root ::= "a" |\nb ::= "y"', "line 2: unexpected '::='"),
        ('root ::= "a"\nb ::= ("y"\n', "line 2: a ( is not closed"),
        ('root ::= "a")', "line 1: unexpected ')'"),
        ('root ::= ""*', "line 1: * follows nothing"),
        ('root ::= "a"{0}+', "line 1: + follows nothing"),
        ('root ::= "a"{,2}', "line 1: a repetition must look like"),
        ('root ::= "a"{3,2}', "line 1: a repetition's bounds"),
        ('root ::= "a"{2000000}', "from at most 1,000,000"),
        (f'root ::= "a"\nb ::= <[{IM_END}]>', f"line 2: <[{IM_END}]> ends a reply"),
        ("root ::= <[999]>", "no token of this model"),
        ("root ::= !<[9-3]>", "no token of this model"),
        ("root ::= <two tokens>", "line 1: '<two tokens>' is no token"),
        ('start ::= "a"', "no rule is named root"),
        ("root ::= [z-a]", "llguidance refuses it"),
        ("root ::= " + '("a")' * 10_000, "more than 10,000 rules"),
        ("root ::= " + "(" * 100_000, "depth"),
        ('{"type": "string"}', "--json-schema"),
        (" ", "empty"),
    ],
    ids=lambda value: value[:30],
)
def test_a_malformed_grammar_gets_one_sentence_and_nothing_is_printed(engine, saved, capfd, grammar, word):
    with pytest.raises(InputError, match=f"^.*{re.escape(word)}.*\\.$"):
        engine.generate("Hi", grammar=saved(grammar))
    assert capfd.readouterr() == ("", "")


def test_a_command_reports_a_malformed_grammar(main_gguf):
    assert_refused(draftline("run", "Hi", "-m", main_gguf, "--grammar", 'root ::= rot "a"'), "line 1")


def test_parsing_a_grammar_leaves_standard_error_alone(engine, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "dup2", lambda *_: pytest.fail("a stream was redirected"))
        assert engine.generate("Hi", grammar='root ::= "a" | "a"').text == "a"


@pytest.mark.parametrize(
    ("grammar", "pattern"),
    [
        ('root ::= ("a"?){0,999}', "a*"),
        ('root ::= e\ne ::= "(" e ")" | "(" e "]" | "(" e "}"', r"\(+"),
        ('root ::= (word " "?){1,100}\nword ::= [a-z]{0,10}', "[a-z ]*"),
        ("root ::= (([a-z]?){0,20}){0,20}", "[a-z]*"),
        ('root ::= root "a" | "b"', "ba*"),
        ('root ::= "a" root | "b" "c" root?', "(a|bc)*b?"),
        ('root ::= (<[97]> | "a" | !<[98]>)*', "(?s)[^b]*"),
    ],
)
def test_an_ambiguous_grammar_is_followed_to_the_limit(engine, grammar, pattern):
    reply = engine.generate("Hi", grammar=grammar, seed=1, max_tokens=60, logit_bias={IM_END: -100})
    assert (bool(re.fullmatch(pattern, reply.text)), reply.generated_tokens) == (True, 60)


@pytest.mark.parametrize(
    ("grammar", "texts"),
    [
        ('root ::= "a" b\nb ::=\n  | "b"', {"a", "ab"}),
        ('root ::= "a" b\r\nb ::= "b" |', {"a", "ab"}),
        ('root ::= ("a" # One.\n  | [\\x62-b] ){ 1 } "#"', {"a#", "b#"}),
        ("root ::= <[97,98-98]>", {"a", "b"}),
        ('root ::= "a"? "ab"', {"ab", "aab"}),
        ('root ::= "x" !<[0-96,99-999]> "y"', {"xay", "xby"}),
        (r'root ::= [\]-] "\t\u00e9/"', {"]\té/", "-\té/"}),
    ],
)
def test_a_grammar_means_what_it_does_to_llama_cpp(engine, grammar, texts):
    options = WILD | {"temperature": 100, "strategy": "off"}
    assert {engine.generate("Hi", grammar=grammar, seed=seed, **options).text for seed in range(10)} == texts


@pytest.mark.parametrize(
    "grammar",
    [
        'root ::= "yes"\n  | "no"\n',
        'root ::=  # Either.\n  | "yes"  # One | two.\n\n  | "no"',
        'root ::= yes_or_no\nyes_or_no ::= yes-or-no | "no"\nyes-or-no ::= "yes"',
    ],
)
def test_a_grammar_may_have_leading_bars_and_underscores(engine, grammar):
    assert {engine.generate("Hi", grammar=grammar, seed=seed, **WILD).text for seed in range(20)} == {
        "yes",
        "no",
    }


@pytest.mark.parametrize("name", [f"<[{IM_START}]>", "<|im_start|>"])
def test_a_grammar_may_name_a_control_token(engine, name):
    assert engine.generate("Hi", grammar=f'root ::= {name} "y_s"').tokens == [IM_START, *b"y_s", IM_END]


class Pet(BaseModel):
    kind: Literal["cat", "dog"]
    legs: int = Field(ge=0, le=4)


@pytest.mark.parametrize(
    "schema", [Pet, Pet.model_json_schema(), json.dumps(Pet.model_json_schema())], ids=range(3)
)
def test_a_schema_may_be_a_class_a_dict_or_text(engine, schema):
    assert Pet.model_validate_json(engine.generate("Hi", json_schema=schema, seed=1).text).legs in range(5)


def test_an_inline_schema_works_on_the_command_line_and_in_a_saved_profile(main_gguf, tmp_path):
    options = ("-m", main_gguf, "--json-schema", '{"enum": ["a/b"]}')
    assert draftline("profiles", "new", profile := tmp_path / "p.toml", *options).returncode == 0
    assert (
        draftline("run", "Hi", *options).stdout == draftline("run", "Hi", "-P", profile).stdout == '"a/b"\n'
    )


@pytest.mark.parametrize(
    "rule",
    [
        {"json_schema": {"const": {"a_long_key": "and a long value"}}},
        {"grammar": 'root ::= "All of this is forced."'},
    ],
    ids=["schema", "grammar"],
)
def test_forced_text_is_drafted_and_changes_nothing(engine, rule):
    counted_clock(engine, lambda width: 1 + width / 10)
    reply = engine.generate("Hi", drafters="grammar", seed=1, **rule)
    assert reply.tokens == engine.generate("Hi", strategy="off", seed=1, **rule).tokens
    assert reply.drafters["grammar"]["accepted"] > len(reply.tokens) / 3


def test_a_logit_bias_bans_and_favours_tokens_whatever_drafts(engine):
    options = {"max_tokens": 20, "seed": 1}
    banned = engine.generate("Hi", **options).tokens
    reply = engine.generate("Hi", logit_bias=[f"{token}-inf" for token in banned], **options)
    assert {*reply.tokens}.isdisjoint(banned)
    assert (
        reply.tokens
        == engine.generate("Hi", logit_bias=dict.fromkeys(banned, -1e9), strategy="off", **options).tokens
    )
    assert engine.generate("Hi", logit_bias={ord("x"): 100}, **options).text == "x" * 20
    with pytest.raises(InputError, match="999, which is no token"):
        engine.generate("Hi", logit_bias="999+1")


@pytest.mark.parametrize("stop", [[*map(str, range(257))], "a" * 4097], ids=["many", "long"])
def test_stop_strings_have_a_limit(engine, stop):
    with pytest.raises(InputError, match="256 stop strings of 4,096"):
        engine.generate("Hi", stop=stop)
