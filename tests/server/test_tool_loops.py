"""A scripted Qwen 3 reasons, calls two tools, gets their results and answers, in each protocol."""

import json

import pytest

from draftline import Engine
from tests.rigs import puppet
from tests.rigs.puppet import Puppet

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {"name": "weather", "description": "The forecast."}
CITIES = [{"city": "Tromsø"}, {"city": "Lima"}]
CALLS = "\n".join(
    f"<tool_call>\n{json.dumps({'name': 'weather', 'arguments': one}, ensure_ascii=False)}\n</tool_call>"
    for one in CITIES
)
ASKED = [{"role": "user", "content": "Where is it dry?"}]

pytestmark = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def rig(served, llama_source, tmp_path_factory):
    models = llama_source / "models"
    path = puppet.write(
        tmp_path_factory.mktemp("puppet") / "m.gguf",
        models / "ggml-vocab-qwen35.gguf",
        models / "templates/Qwen-Qwen3-0.6B.jinja",
    )
    with (
        Engine(model=path, temperature=0, draft_max=3, prompt_cache=False, threads=1) as engine,
        served(engine) as clients,
    ):
        yield Puppet(engine), clients


@pytest.fixture
def clients(rig):
    model, clients = rig
    model.will_say(f"<think>\nTwo places.\n</think>\n\nI will look.\n{CALLS}", "In Lima.")
    yield clients
    first, second = model.prompts
    assert "The forecast." in first
    assert f"I will look.\n{CALLS}<|im_end|>" in second
    assert "<tool_response>\nrain\n</tool_response>\n<tool_response>\nsun\n</tool_response>" in second
    assert "Two places." in second


def test_chat_completions(clients, stream):
    def ask(messages):
        options = {
            "model": "any",
            "messages": messages,
            "tools": [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}],
        }
        if not stream:
            return clients.openai.chat.completions.create(**options).choices[0]
        with clients.openai.chat.completions.stream(**options) as events:
            return events.get_final_completion().choices[0]

    first = ask(ASKED)
    message = first.message
    assert (first.finish_reason, message.reasoning_content, message.content) == (
        "tool_calls",
        "Two places.",
        "I will look.",
    )
    assert [json.loads(call.function.arguments) for call in message.tool_calls] == CITIES
    results = [
        {"role": "tool", "tool_call_id": call.id, "content": text}
        for call, text in zip(message.tool_calls, ("rain", "sun"), strict=True)
    ]
    second = ask([*ASKED, message, *results])
    assert (second.finish_reason, second.message.content) == ("stop", "In Lima.")


def test_responses(clients, stream):
    def ask(items):
        tool = TOOL | {"type": "function", "parameters": SCHEMA, "strict": False}
        group = {"type": "namespace", "name": "sky", "description": "An MCP server.", "tools": [tool]}
        options = {"model": "any", "input": items, "tools": [group if stream else tool]}
        if not stream:
            return clients.openai.responses.create(**options)
        with clients.openai.responses.stream(**options) as events:
            return events.get_final_response()

    first = ask(ASKED)
    thought, _, *calls = first.output
    assert (thought.content[0].text, first.output_text) == ("Two places.", "I will look.")
    assert [json.loads(call.arguments) for call in calls] == CITIES
    assert {call.namespace for call in calls} == {"sky" if stream else None}
    assert 0 < first.usage.output_tokens_details.reasoning_tokens < 10
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": text}
        for call, text in zip(calls, ("rain", "sun"), strict=True)
    ]
    assert ask([*ASKED, *first.output, *results]).output_text == "In Lima."


def test_messages(clients, stream):
    def ask(messages):
        options = {
            "model": "any",
            "messages": messages,
            "max_tokens": 2000,
            "tools": [TOOL | {"input_schema": SCHEMA}],
        }
        options["thinking"] = {"type": "enabled", "budget_tokens": 1024}
        if not stream:
            return clients.anthropic.messages.create(**options)
        with clients.anthropic.messages.stream(**options) as events:
            return events.get_final_message()

    first = ask(ASKED)
    thought, text, *calls = first.content
    assert (first.stop_reason, thought.thinking, text.text) == ("tool_use", "Two places.", "I will look.")
    assert [call.input for call in calls] == CITIES
    results = [
        {"type": "tool_result", "tool_use_id": call.id, "content": text}
        for call, text in zip(calls, ("rain", "sun"), strict=True)
    ]
    second = ask(
        [*ASKED, {"role": "assistant", "content": first.content}, {"role": "user", "content": results}]
    )
    assert (second.stop_reason, second.content[0].text) == ("end_turn", "In Lima.")
