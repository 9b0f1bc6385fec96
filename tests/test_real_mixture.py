"""Granite 3.1 1B, a mixture of experts, downloaded from Hugging Face and converted as a user's would be."""

import json

import pytest

from draftline import Engine

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct:Q8_0"
WEATHER = {
    "name": "get_weather",
    "description": "Get the current weather in a city.",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}


@pytest.fixture(scope="module")
def granite(real_models):
    with Engine(model=MODEL, ctx_size=1024, temperature=0, max_tokens=40) as engine:
        yield engine


def test_token_ids_are_those_of_the_published_tokenizer(granite):
    expected = "383 225 36 34 36 38 30 5499 43738 587 225 11873 25950 398 35 30 36 39 34 32 719 16694"
    tokens = granite.tokenize("In 2024, naïve 天 costs $1,250.\n\n  Done", raw=True)
    assert " ".join(map(str, tokens)) == expected


def test_it_calls_a_tool_and_uses_the_result(granite):
    asked = {"role": "user", "content": "What is the weather in Oslo?"}
    (call,) = granite.generate([asked], tools=[WEATHER]).tool_calls
    assert json.loads(call["function"]["arguments"]) == {"city": "Oslo"}
    called = {"role": "assistant", "content": None, "tool_calls": [call]}
    result = {"role": "tool", "tool_call_id": call["id"], "content": '{"sky": "snow", "celsius": -17}'}
    assert "17" in granite.generate([asked, called, result], tools=[WEATHER]).text
