"""The limits on the size of a request, as docs/serve.md states them."""

import pytest

HI = [{"role": "user", "content": "Hi"}]
TEXT = {"type": "text", "text": "a"}
CALL = {"type": "tool_use", "id": "c", "name": "f"}
CHAT, MESSAGES, COUNT = "chat/completions", "messages", "messages/count_tokens"


def saying(content, role="user"):
    return {"messages": [{"role": role, "content": content}]}


@pytest.mark.parametrize("is_chunked", [False, True])
def test_a_body_past_the_limit_is_413(clients, is_chunked):
    parts = [b" " * 2**20] * 17
    response = clients.http.post(f"/v1/{CHAT}", content=iter(parts) if is_chunked else b"".join(parts))
    assert response.status_code == 413


def test_too_many_values_are_413_before_the_body_is_parsed(clients):
    response = clients.http.post("/v1/completions", content=b'{"prompt": [' + b"1," * 500_000)
    assert (response.status_code, "500,000" in response.text) == (413, True)


@pytest.mark.parametrize(
    ("route", "body", "limit"),
    [
        (CHAT, {"messages": HI * 10_001}, "10,000"),
        (MESSAGES, {"messages": HI * 10_001}, "10,000"),
        ("responses", {"input": HI * 10_001}, "10,000"),
        (MESSAGES, saying([TEXT] * 10_001), "10,000"),
        (
            MESSAGES,
            {"messages": saying([{"type": "tool_result", "tool_use_id": "c"}] * 5001)["messages"] * 2},
            "10,000",
        ),
        (CHAT, {"messages": [{"role": "assistant", "tool_calls": [CALL] * 1001}]}, "1,000"),
        (MESSAGES, saying([CALL] * 1001, "assistant"), "1,000"),
        (CHAT, {"messages": HI, "logit_bias": dict.fromkeys(range(10_001), 1)}, "10,000"),
        (CHAT, {"messages": HI, "stop": ["a"] * 65}, "64"),
        (MESSAGES, {"messages": HI, "stop_sequences": ["a" * 1001]}, "1,000"),
        (CHAT, {"messages": HI, "n": 65}, "64"),
        ("completions", {"prompt": ["a"] * 33, "n": 2}, "64"),
        (COUNT, saying("a" * 4_000_000), "4,000,000"),
        ("responses/input_tokens", {"input": "a" * 4_000_000}, "4,000,000"),
        (CHAT, {"messages": HI, "n": 64, "prediction": {"content": "a" * 70_000}}, "4,000,000"),
        ("completions", {"prompt": ["a"] * 64, "prediction": {"content": "a" * 70_000}}, "4,000,000"),
        (CHAT, {"messages": HI, "prediction": {"content": "a" * (2**20 + 1)}}, "1 MiB"),
        (CHAT, {"messages": HI, "json_schema": {"description": "a" * 2**20}}, "1 MiB"),
        (CHAT, {"messages": HI, "tools": [{"name": f"f{at}"} for at in range(513)]}, "512"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_request_past_a_limit_is_refused_and_told_the_limit(clients, route, body, limit):
    response = clients.http.post(f"/v1/{route}", json=body)
    assert (response.status_code, limit in response.json()["error"]["message"]) == (400, True), response.text


def test_a_request_at_the_limits_is_read_whole(clients):
    def count(body):
        return clients.http.post(f"/v1/{COUNT}", json=body).json()["input_tokens"]

    assert count(saying([TEXT] * 10_000)) == count(saying("\n".join("a" * 10_000)))
    turns = [*HI, {"role": "assistant", "content": "Yes"}]
    assert count({"messages": turns * 5000}) > 10 * 10_000
