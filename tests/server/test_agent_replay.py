"""An agent's thirty turns in each protocol: what an earlier request held must come from the cache."""

import json

import pytest

from draftline import Engine, Reporter
from draftline.decoding.slot import shared_length
from draftline.settings.resolve import resolve
from lab.agent import requests
from tests.rigs.agents import MODELS, options_for


def as_chat(messages, tools):
    tools = [{"type": "function", "function": tool} for tool in tools]
    return "/v1/chat/completions", {"messages": messages, "tools": tools, "max_tokens": 8}


def as_ollama(messages, tools):
    def message(one):
        calls = [call["function"] for call in one.get("tool_calls", ())]
        calls = [{"function": call | {"arguments": json.loads(call["arguments"])}} for call in calls]
        said = {"role": one["role"], "content": one.get("content", "")}
        return said | ({"thinking": one["reasoning_content"], "tool_calls": calls} if calls else {})

    body = {"messages": [*map(message, messages)], "tools": as_chat(messages, tools)[1]["tools"]}
    return "/api/chat", body | {"stream": False, "options": {"num_predict": 8}}


def as_messages(messages, tools):
    def message(one):
        if one["role"] == "tool":
            result = {"type": "tool_result", "tool_use_id": one["tool_call_id"], "content": one["content"]}
            return {"role": "user", "content": [result]}
        for call in one.get("tool_calls", ()):
            thought = {"type": "thinking", "thinking": one["reasoning_content"], "signature": ""}
            use = {"type": "tool_use", "id": call["id"], "name": call["function"]["name"]}
            return {
                "role": "assistant",
                "content": [thought, use | {"input": json.loads(call["function"]["arguments"])}],
            }
        return one

    body = {"messages": [message(one) for one in messages if one["role"] != "system"], "max_tokens": 8}
    body |= {"system": messages[0]["content"]} if messages[0]["role"] == "system" else {}
    return "/v1/messages", body | {
        "tools": [{"name": one["name"], "input_schema": one["parameters"]} for one in tools]
    }


def as_responses(messages, tools):
    def items(one):
        if one["role"] == "tool":
            return [
                {"type": "function_call_output", "call_id": one["tool_call_id"], "output": one["content"]}
            ]
        for call in one.get("tool_calls", ()):
            thought = [{"type": "reasoning_text", "text": one["reasoning_content"]}]
            made = {"type": "function_call", "call_id": call["id"], **call["function"]}
            return [{"type": "reasoning", "summary": [], "content": thought}, made]
        return [one]

    body = {"input": [item for one in messages for item in items(one)], "max_output_tokens": 8}
    return "/v1/responses", body | {"tools": [{"type": "function", **tool} for tool in tools]}


@pytest.mark.slow
@pytest.mark.parametrize("protocol", [as_chat, as_messages, as_responses, as_ollama])
@pytest.mark.parametrize(("architecture", "template"), MODELS)
def test_nineteen_tokens_in_twenty_are_reused(
    llama_source, kernels, served, tmp_path, architecture, template, protocol
):
    settings = resolve(None, options_for(llama_source, tmp_path, architecture, template))
    jobs, prompts, held, reused = [], [], 0, 0
    with Engine.from_settings(settings, Reporter(), batch_size=8) as engine, served(engine) as clients:
        scheduler = engine._pair.scheduler
        scheduler.submit = lambda job, submit=scheduler.submit: (jobs.append(job), submit(job))
        for request in requests(words=16):
            route, body = protocol(*request)
            response = clients.http.post(route, json=body | {"model": "local"})
            assert response.status_code == 200, response.text
            prompt = jobs[-1].history[: jobs[-1].prompt_length]
            held += (most := max((shared_length(prompt, other) for other in prompts), default=0))
            reused += min(len(prompt) - jobs[-1].tally.read, most)
            prompts.append(prompt)
    assert held >= 0.85 * sum(map(len, prompts))  # The prompts' starts do not move.
    assert reused >= 0.95 * held
