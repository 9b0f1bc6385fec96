"""Requests in the shapes that coding agents and client libraries send by default."""

import json
import re

import pytest

from tests.rigs import tiny
from tests.server.test_running import until

HI = [{"role": "user", "content": "Hi"}]
PATH = {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]}
IGNORED = "x-draftline-ignored"


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


@pytest.fixture
def ask(rig):
    """Returns the response, and the prompt that the model read."""
    model, clients = rig

    def post(route, body, says="Done.", **options):
        model.will_say(says)
        response = clients.http.post(f"/v1/{route}", json=body, **options)
        assert response.status_code == 200, response.text
        return response, model.prompts[0]

    return post


def test_what_is_unknown_is_named_in_a_header_and_once_in_the_log(clients, server):
    body = {"messages": HI, "max_tokens": 1, "flair": 3, "é\r\nx": 1, "tools": [{"type": "web_search"}]}
    for _ in range(2):
        response = clients.http.post("/v1/chat/completions", json=body)
        assert (response.status_code, response.headers[IGNORED]) == (200, "tools: web_search, flair, ???x")
    assert server.log.count("flair") == 1


def test_the_log_says_what_was_reused_and_where_the_prompt_differed(clients, server):
    for ending in ("pears", "plums"):
        clients.http.post("/v1/completions", json={"prompt": f"{'We like ' * 5}{ending}", "max_tokens": 1})
    until(lambda: "42 of 46 prompt tokens reused, first difference at token 42" in server.log)


def test_the_context_comes_from_the_model_and_clients_are_told_it(new_server, tmp_path):
    def longer(writer):
        writer.kv_data[0]["llama.context_length"].value = 20_000

    server = new_server("-m", tiny.write_gguf(tmp_path / "long.gguf", edit=longer))
    assert server.client.get("/v1/models").json()["data"][0]["max_model_len"] == 20_000
    assert len(re.findall(r"(TOKENS=|window=|context.: )20000", server.log)) == 3


def test_claude_code(ask):
    def body(nonce):
        image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
        added = {"type": "tool_definition", "definition": {"name": "Later", "input_schema": PATH}}
        return {
            "system": [
                {"type": "text", "text": f"x-anthropic-billing-header: cch={nonce};"},
                {"type": "text", "text": "You edit code.", "cache_control": {"type": "ephemeral"}},
            ],
            "messages": [
                *HI,
                {
                    "role": "assistant",
                    "content": [{"type": "tool_use", "id": "t", "name": "Read", "input": {}}],
                },
                {
                    "role": "user",
                    "content": [{"type": "tool_result", "tool_use_id": "t", "content": [image]}],
                },
                {
                    "role": "system",
                    "content": [{"type": "tool_addition", "tool": added}, {"type": "text", "text": "Go on."}],
                },
            ],
            "tools": [
                {"name": "Read", "input_schema": PATH},
                {"type": "web_search_20250305", "name": "web_search"},
            ],
            "max_tokens": 32000,
            "thinking": {"type": "adaptive"},
            "output_config": {"effort": "high"},
            "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            "metadata": {"user_id": nonce},
            "safeguards": [{"type": "any"}],
        }

    response, prompt = ask("messages?beta=true", body("1"), call("Later", path="a"))
    assert (response.json()["content"][0]["name"], ask("messages", body("2"))[1]) == ("Later", prompt)
    assert "image was left out" in prompt
    assert response.headers[IGNORED] == "content: image, tools: web_search_20250305, safeguards"


@pytest.mark.parametrize("stream", [False, True])
def test_codex(ask, stream):
    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin"'}
    search = {"type": "function", "name": "search", "strict": False, "parameters": PATH}
    body = {
        "instructions": "You edit code.",
        "input": [
            {"type": "message", "role": "developer", "content": [{"type": "input_text", "text": "Ask."}]},
            *HI,
        ],
        "tools": [
            {"type": "custom", "name": "apply_patch", "description": "Edits.", "format": grammar},
            *({"type": "namespace", "name": name, "tools": [search]} for name in ("wiki", "mail")),
            {"type": "web_search", "external_web_access": False},
        ],
        "reasoning": {"summary": "auto"},
        "text": {"verbosity": "low"},
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "a",
        "store": False,
        "stream": stream,
    }
    calls = f"{call('apply_patch', input='*** Begin' + chr(10))}\n{call('mail__search', path='a')}"
    response, prompt = ask("responses", body, calls)
    answer = json.loads(response.text.rpartition("data: ")[2])
    patch, found = output = answer.get("response", answer)["output"]
    assert (patch["type"], patch["input"], "*** Begin" in prompt) == ("custom_tool_call", "*** Begin\n", True)
    assert (found["namespace"], found["name"]) == ("mail", "search")
    choice = {"type": "function", "namespace": "wiki", "name": "search"}
    chosen, _ = ask("responses", body | {"tool_choice": choice}, call("wiki__search", path="a"))
    assert '"namespace": "wiki"' in chosen.text.rpartition('"output"')[2]
    results = [{"type": f"{one['type']}_output", "call_id": one["call_id"], "output": "ok"} for one in output]
    assert calls in ask("responses", body | {"input": [*body["input"], *output, *results]})[1]


def test_items_are_kept_only_for_their_own_key_and_only_if_they_may_be_stored(new_server):
    client = new_server("--api-key", "a", "--api-key", "b").client

    def post(key, **body):
        return client.post("/v1/responses", json=body | {"max_output_tokens": 2}, headers={"x-api-key": key})

    for store, key, status in ((True, "a", 200), (True, "b", 400), (False, "a", 400)):
        (item,) = post("a", input="Hi", store=store).json()["output"]
        assert post(key, input=[*HI, {"id": item["id"]}, *HI]).status_code == status


@pytest.mark.parametrize(
    "odd",
    [
        {"type": "string", "pattern": r"^(?!x)\p{Lu}[\p{L}-\p{Foo}]*$"},
        {"$ref": "#/definitions/absent"},
        {"type": "string", "required": True},
        {"type": "any"},
        {"allOf": [{"type": "string"}, {"type": "integer"}]},
    ],
)
def test_a_schema_that_cannot_be_enforced_is_loosened_unless_it_is_strict(ask, rig, odd):
    schema = {
        "properties": {"a": odd | {"description": "Odd."}, "b": {"enum": ["x"]}},
        "required": ["a", "b"],
    }
    tool = {"type": "function", "function": {"name": "f", "parameters": schema}}
    response, prompt = ask("chat/completions", {"messages": HI, "tools": [tool]}, call("f", a="Ab", b="x"))
    (made,) = response.json()["choices"][0]["message"]["tool_calls"]
    assert (json.loads(made["function"]["arguments"]), "Odd." in prompt) == ({"a": "Ab", "b": "x"}, True)
    assert (response.headers[IGNORED], '["x"]' in prompt) == (
        "tools: part of the schema of f",
        "allOf" not in odd,
    )
    tool["function"]["strict"] = True
    for strict in ({"tools": [tool]}, {"json_schema": schema}):
        assert rig[1].http.post("/v1/chat/completions", json={"messages": HI} | strict).status_code == 400


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [("null", "{}"), ("[1]", '{"arguments": [1]}'), (json.dumps('{"a": 1}'), '{"a": 1}')],
)
def test_a_past_call_may_have_any_arguments_and_an_image_as_its_result(ask, arguments, shown):
    called = {
        "role": "assistant",
        "tool_calls": [{"id": "c", "function": {"name": "f", "arguments": arguments}}],
    }
    result = {
        "role": "tool",
        "tool_call_id": "c",
        "content": [{"type": "image_url", "image_url": {"url": "x"}}],
    }
    body = {"messages": [*HI, called, result], "chat_template_kwargs": {"preserve_thinking": True}}
    assert f'"arguments": {shown}' in ask("chat/completions", body)[1]


def test_allowed_tools_limits_the_calls_and_leaves_the_prompt(ask):
    body = {"input": "Hi", "tools": [{"type": "function", "name": name} for name in "ab"]}
    choice = {"type": "allowed_tools", "mode": "required", "tools": [{"type": "function", "name": "b"}]}
    response, prompt = ask("responses", body | {"tool_choice": choice}, call("a"))
    assert (response.json()["output"][0]["name"], ask("responses", body)[1]) == ("b", prompt)
