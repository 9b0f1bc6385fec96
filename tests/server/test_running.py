"""Who may connect, the limits, clients that leave or dawdle, and stopping."""

import json
import signal
import socket
import threading
import time
from contextlib import ExitStack

import pytest

from draftline import Engine
from lab.load_test import apply_load, raw_request
from tests.rigs.process import assert_refused, draftline

CHAT = "/v1/chat/completions"


def asking(text="Hi", **fields):
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 4} | fields


def sent(port, body):
    connection = socket.create_connection(("127.0.0.1", port), timeout=60)
    connection.sendall(raw_request("chat/completions", json.dumps(body).encode()))
    return connection


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Gate:
    """Holds each pass of the main model back until it is let through."""

    def __init__(self, engine):
        self.passes, self._turns, main = 0, threading.Semaphore(0), engine._pair.main
        extend = main.extend

        def held(reads):
            self.passes += 1
            self._turns.acquire(timeout=60)
            return extend(reads)

        main.extend = held

    def let_through(self, passes=10**4):
        self._turns.release(passes)


def test_a_key_is_needed_everywhere_but_for_health_and_nothing_private_is_logged(new_server):
    server = new_server("--api-key", "sesame", "--api-key", "second")
    post, body = server.client.post, asking("a private matter")
    offers = [
        {},
        {"authorization": "Bearer wrong"},
        {"x-api-key": b"\xe9"},
        {"authorization": "bearer sesame"},
        {"x-api-key": "second"},
    ]
    assert [post(CHAT, json=body, headers=one).status_code for one in offers] == [401, 401, 401, 200, 200]
    assert [
        server.client.get(path).status_code
        for path in ("/metrics", "/v1/models?sesame", "/sesame", "/health")
    ] == [401, 401, 401, 200]
    assert post("/v1/messages", json=body).json()["error"]["type"] == "authentication_error"
    until(lambda: "/v1/messages 401" in server.log)
    assert not any(word in server.log for word in ("private", "sesame", "second", "wrong"))


def test_foreign_hosts_and_origins_are_refused_unless_allowed(new_server):
    client = new_server("--allow-host", "Box.local", "--allow-origin", "http://app.example/").client
    statuses = {
        "host": {
            "localhost:1": 200,
            "[::1]:80": 200,
            "box.local:8080": 200,
            "evil.example": 403,
            "127.0.0.1.evil.example": 403,
        },
        "origin": {
            "http://app.example": 200,
            "http://evil.example": 403,
            "null": 403,
            "http://localhost:3000": 403,
        },
    }
    for name, expected in statuses.items():
        assert {
            one: client.post(CHAT, json=asking(), headers={name: one}).status_code for one in expected
        } == expected
    asked = client.options(
        CHAT, headers={"origin": "http://app.example", "access-control-request-headers": "x-api-key"}
    )
    assert (asked.headers["access-control-allow-origin"], asked.headers["access-control-allow-headers"]) == (
        "http://app.example",
        "x-api-key",
    )


@pytest.mark.parametrize(
    ("options", "word"),
    [
        (["--host", "0.0.0.0"], "--no-api-key"),
        (["--host", ""], "--no-api-key"),
        (["--api-key", ""], "empty"),
        (["--api-key", "a", "--no-api-key"], "contradict"),
        (["--allow-origin", "app.example"], "--allow-origin"),
        (["--allow-host", "http://box"], "--allow-host"),
        (["--tool-choice", "required", "--port", 0], "no tools"),
    ],
)
def test_unsafe_or_wrong_options_are_refused(main_gguf, options, word):
    assert_refused(draftline("serve", "-m", main_gguf, *options), word)


def test_a_port_in_use_is_refused(main_gguf, server):
    assert_refused(draftline("serve", "-m", main_gguf, "--port", server.port), "in use")


@pytest.mark.parametrize("is_chunked", [False, True])
def test_a_body_past_the_limit_is_413(clients, is_chunked):
    parts = [b" " * 2**20] * 17
    assert clients.http.post(CHAT, content=iter(parts) if is_chunked else b"".join(parts)).status_code == 413


def test_a_full_queue_is_429_and_too_many_connections_503(served, engine):
    gate = Gate(engine)
    with served(engine, most_answers=2, most_connections=4) as clients, ExitStack() as opened:
        waiting = [opened.enter_context(sent(clients.port, asking())) for _ in range(2)]
        until(lambda: sum(clients.service.counts) == 2)
        refused = clients.http.post(CHAT, json=asking())
        assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
        for _ in range(3):
            opened.enter_context(socket.create_connection(("127.0.0.1", clients.port)))
        until(lambda: clients.http.get("/health").status_code == 503)
        gate.let_through()
        assert [one.recv(12) for one in waiting] == [b"HTTP/1.1 200"] * 2


def test_a_connection_that_sends_no_request_is_closed(served, engine, monkeypatch):
    monkeypatch.setattr("draftline.server.listening.IDLE_SECONDS", 0.05)
    monkeypatch.setattr("draftline.server.app.BODY_SECONDS", 0.2)
    with served(engine) as clients:
        for start, answer in ((b"POST /v1/", b""), (raw_request("messages", b"{}")[:-1], b"HTTP/1.1 408")):
            with socket.create_connection(("127.0.0.1", clients.port), timeout=60) as connection:
                connection.sendall(start)
                assert connection.recv(12) == answer


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prompt", ["Hi", "x" * 900], ids=["writing", "reading"])
def test_a_client_that_leaves_frees_its_place_within_a_round(served, main_gguf, kernels, prompt, stream):
    with Engine(model=main_gguf, ctx_size=1024, strategy="off") as engine, served(engine) as clients:
        gate = Gate(engine)
        with sent(clients.port, asking(prompt, max_tokens=100, stream=stream)):
            gate.let_through(1)
            until(lambda: gate.passes == 2)
            (job,) = engine._pair.scheduler.running
            assert bool(job.tally.passes) == (prompt == "Hi")
        until(lambda: job.cancelled)
        gate.let_through()
        until(lambda: clients.service.counts == (0, 0))
        assert gate.passes == 2


def test_a_client_that_does_not_read_holds_nobody_up(served, main_gguf, kernels):
    with Engine(model=main_gguf, ctx_size=2048, parallel=1) as engine, served(engine) as clients:
        megabytes = asking(
            max_tokens=1500, stream=True, logprobs=True, top_logprobs=100
        )  # More than sockets hold.
        with sent(clients.port, megabytes):
            until(lambda: clients.http.get("/metrics").text.count("generated_tokens_total 1500"))
            assert clients.http.post(CHAT, json=asking()).status_code == 200


@pytest.mark.parametrize(
    ("route", "body", "ping"),
    [
        ("chat/completions", asking(), ": ping"),
        ("messages", asking(), "event: ping"),
        ("responses", {"input": "Hi", "max_output_tokens": 4}, "event: response.in_progress"),
    ],
    ids=range(3),
)
def test_a_silent_stream_is_pinged(served, engine, monkeypatch, route, body, ping):
    monkeypatch.setattr("draftline.server.answering.PING_SECONDS", 0.02)
    gate, pings = Gate(engine), 0
    with (
        served(engine) as clients,
        clients.http.stream("POST", f"/v1/{route}", json=body | {"stream": True}) as response,
    ):
        for line in response.iter_lines():
            if (pings := pings + (line == ping)) == 3:
                gate.let_through()
    assert pings >= 3


@pytest.mark.parametrize(("grace", "ending"), [(600, "[DONE]"), (0, "The server is stopping")])
def test_sigterm_lets_an_answer_finish_or_ends_it_with_an_error(new_server, grace, ending):
    server = new_server("--grace", grace, "-c", 16384, "--strategy", "off")
    body = asking(max_tokens=1000 if grace else 16000, stream=True)
    with server.client.stream("POST", CHAT, json=body) as response:
        lines = response.iter_lines()
        next(lines)
        server.process.terminate()
        assert ending in [*filter(None, lines)][-1]
    assert (server.process.wait(60), "Traceback" in server.log) == (-signal.SIGTERM, False)


def test_a_lost_worker_gives_503_and_ends_the_server(new_server, new_worker):
    worker = new_worker()
    server = new_server("--rpc", worker.address)
    assert server.client.post(CHAT, json=asking()).status_code == 200
    worker.close()
    response = server.client.post(CHAT, json=asking("Again"))
    assert (response.status_code, server.process.wait(60)) == (503, 1)
    assert worker.address in server.log


def test_two_thousand_requests_of_every_kind(main_gguf, draft_gguf, kernels):
    found = apply_load({"model": main_gguf, "draft": draft_gguf}, 2000)
    assert found["outcomes"].keys() == {"right", "left", "odd body: 200", "odd body: 400"}
    assert (found["unfinished"], found["bugs"]) == (0, 0)
