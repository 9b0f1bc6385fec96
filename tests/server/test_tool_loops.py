"""A scripted Qwen 3 reasons, calls two tools, gets their results and answers, in each protocol."""

import json

import pytest

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOL = {"name": "weather", "description": "The forecast."}
CITIES = [{"city": "Tromsø"}, {"city": "Lima"}]
CALLS = "\n".join(
    f"<tool_call>\n{json.dumps({'name': 'weather', 'arguments': one}, ensure_ascii=False)}\n</tool_call>"
    for one in CITIES
)
ASKED = [{"role": "user", "content": "Where is it dry?"}]

pytestmark = pytest.mark.parametrize("stream", [False, True])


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


def test_ollama(clients, stream):
    def ask(messages):
        tools = [{"type": "function", "function": TOOL | {"parameters": SCHEMA}}]
        answer = clients.ollama.chat("any", messages, tools=tools, stream=stream)
        parts = [one.message for one in (answer if stream else [answer])]
        texts = {key: "".join(one[key] or "" for one in map(dict, parts)) for key in ("content", "thinking")}
        return texts | {
            "role": "assistant",
            "tool_calls": [call for one in parts for call in one.tool_calls or ()],
        }

    first = ask(ASKED)
    assert (first["thinking"], first["content"]) == ("Two places.", "I will look.")
    assert [call.function.arguments for call in first["tool_calls"]] == CITIES
    results = [{"role": "tool", "tool_name": "weather", "content": text} for text in ("rain", "sun")]
    assert ask([*ASKED, first, *results])["content"] == "In Lima."


def test_responses_whose_items_come_back_as_references(clients, stream):
    tools = [TOOL | {"type": "function", "parameters": SCHEMA, "strict": False}]
    answer = clients.openai.responses.create(model="any", input=ASKED, tools=tools, stream=stream)
    output = [*answer][-1].response.output if stream else answer.output
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": text}
        for call, text in zip(output[2:], ("rain", "sun"), strict=True)
    ]
    items = [*ASKED, *({"type": "item_reference", "id": item.id} for item in output), *results]
    assert clients.openai.responses.create(model="any", input=items, tools=tools).output_text == "In Lima."
