"""Who may connect, the limits, clients that leave or dawdle, and stopping."""

import json
import signal
import socket
import sys
import threading
import time
from contextlib import ExitStack, closing

import pytest
import typer

from draftline import Engine, InputError
from draftline.commands.app import app_for
from draftline.server.access import Access
from draftline.server.listening import Server
from draftline.storage import folders
from lab.load_test import apply_load, raw_request
from lab.loopback_server import LoopbackServer

CHAT = "/v1/chat/completions"


def asking(text="Hi", **fields):
    return {"messages": [{"role": "user", "content": text}], "max_tokens": 4} | fields


def sent(port, body):
    connection = socket.create_connection(("127.0.0.1", port), timeout=60)
    connection.sendall(raw_request("chat/completions", json.dumps(body).encode()))
    return connection


def serve(*options):
    """Runs the command in this process, which saves importing the server anew."""
    typer.main.get_command(app_for()).main(["serve", *map(str, options)], standalone_mode=False)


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


@pytest.fixture
def engine(main_gguf, kernels):
    with Engine(model=main_gguf, ctx_size=1024, strategy="off", threads=1) as engine:
        yield engine


@pytest.fixture(scope="module")
def guarded(main_gguf, kernels):
    keys = ("--api-key", "sesame", "--api-key", "second")
    allowed = ("--allow-host", "Box.local", "--allow-origin", "http://app.example/")
    with closing(LoopbackServer("-m", main_gguf, "-t", 1, *keys, *allowed)) as server:
        yield server


def test_a_key_is_needed_everywhere_but_for_health_and_nothing_private_is_logged(guarded):
    post, body = guarded.client.post, asking("a private matter")
    offers = [
        {},
        {"authorization": "Bearer wrong"},
        {"x-api-key": b"\xe9"},
        {"authorization": "bearer sesame"},
        {"x-api-key": "second"},
    ]
    assert [post(CHAT, json=body, headers=one).status_code for one in offers] == [401, 401, 401, 200, 200]
    assert [
        guarded.client.get(path).status_code
        for path in ("/metrics", "/v1/models?sesame", "/sesame", "/health")
    ] == [401, 401, 401, 200]
    assert post("/v1/messages", json=body).json()["error"]["type"] == "authentication_error"
    until(lambda: "/v1/messages 401" in guarded.log)
    assert not any(word in guarded.log for word in ("private", "sesame", "second", "wrong"))


def test_answers_are_drafted_from_those_of_the_same_key_only(guarded):
    def accepted(key, **fields):
        body = asking("Tell a story.") | {"max_tokens": 40, "temperature": 2, "seed": 7, **fields}
        answer = guarded.client.post(CHAT, json=body, headers={"x-api-key": key}).json()
        texts.add(answer["choices"][0]["message"]["content"])
        return answer["usage"]["completion_tokens_details"]["accepted_prediction_tokens"]

    texts = set()
    strangers = [accepted("sesame", cache_prompt=False), accepted("sesame")]
    again = accepted("sesame")
    strangers += [accepted("second"), accepted("sesame", cache_prompt=False)]
    assert max(strangers) < 10 < again
    assert len(texts) == 1


@pytest.mark.parametrize("cache_prompt", [True, False])
def test_a_prompt_is_cached_for_its_own_key_only(guarded, cache_prompt):
    def cached(key):
        body = asking(f"{cache_prompt}. " * 20, cache_prompt=cache_prompt)
        usage = guarded.client.post(CHAT, json=body, headers={"x-api-key": key}).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert max(cached("sesame"), cached("second")) < 50 < min(cached("sesame"), cached("second"))


def test_an_only_key_is_the_default_owner_and_others_keep_theirs_when_the_list_changes():
    def owner(*keys):
        return Access(keys).check_key({"x-api-key": "a"})

    assert owner() == owner("a") == owner("a", "a") == "" != owner("a", "b") == owner("c", "a")


def test_foreign_hosts_and_origins_are_refused_unless_allowed(guarded):
    client, key = guarded.client, {"x-api-key": "sesame"}
    statuses = {
        "host": {
            "localhost:1": 200,
            "[::1]:80": 200,
            "box.local:8080": 200,
            "host.docker.internal:8080": 200,
            "evil.example": 403,
            "127.0.0.1.evil.example": 403,
        },
        "origin": {
            "http://app.example": 200,
            "http://evil.example": 403,
            "null": 403,
            "vscode-webview://1a2b": 200,
            "tauri://localhost": 200,
            "http://localhost:3000": 403,
        },
    }
    for name, expected in statuses.items():
        assert {
            one: client.post(CHAT, json=asking(), headers={name: one} | key).status_code for one in expected
        } == expected
        assert "evil.example" in client.get("/health", headers={name: "evil.example"}).text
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
    with pytest.raises(InputError, match=word):
        serve("-m", main_gguf, *options)


def test_a_port_in_use_is_refused(main_gguf, guarded):
    with pytest.raises(InputError, match="in use"):
        serve("-m", main_gguf, "--port", guarded.port)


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
    monkeypatch.setattr("draftline.server.routes.BODY_SECONDS", 0.2)
    with served(engine) as clients:
        for start, answer in ((b"POST /v1/", b""), (raw_request("messages", b"{}")[:-1], b"HTTP/1.1 408")):
            with socket.create_connection(("127.0.0.1", clients.port), timeout=60) as connection:
                connection.sendall(start)
                assert connection.recv(12) == answer


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prompt", ["Hi", "x" * 900], ids=["writing", "reading"])
def test_a_client_that_leaves_frees_its_place_within_a_round(served, engine, prompt, stream):
    with served(engine) as clients:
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
    with Engine(model=main_gguf, parallel=1, threads=1) as engine, served(engine) as clients:
        # Every event has the model's name, so this answer is more than sockets hold.
        clients.service.default = clients.service.default._replace(name="m" * 200_000)
        with sent(clients.port, asking(max_tokens=100, stream=True)):
            until(lambda: clients.http.get("/metrics").text.count("generated_tokens_total 100"))
            assert clients.http.post(CHAT, json=asking()).status_code == 200
            assert 'status="200"} 1\n' in clients.http.get("/metrics").text  # The first is still being sent.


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


@pytest.mark.parametrize(("flags", "is_kept"), [((), False), (("--prompt-cache",), True)])
def test_prompts_reach_the_disk_only_if_that_is_asked_for(main_gguf, kernels, monkeypatch, flags, is_kept):
    def answer_one(server, listener):
        with server._service.default.open(0) as engine:
            engine.generate("A long prompt. " * 40, max_tokens=1)

    monkeypatch.setattr("draftline.decoding.scheduler._SLOW_SECONDS", 0)
    monkeypatch.setattr(Server, "serve_on", answer_one)
    monkeypatch.setattr(sys, "setswitchinterval", lambda seconds: None)
    serve("-m", main_gguf, "-t", 1, "--port", 0, *flags)
    assert any(path.is_file() for path in folders.cache("prompts").rglob("*")) == is_kept


@pytest.mark.parametrize(("grace", "ending"), [(600, "[DONE]"), (0, "The server is stopping")])
def test_sigterm_lets_an_answer_finish_or_ends_it_with_an_error(new_server, grace, ending):
    server = new_server("--grace", grace, "-c", 16384, "--strategy", "off")
    body = asking(max_tokens=500 if grace else 16000, stream=True)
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


@pytest.mark.parametrize("count", [200, pytest.param(2000, marks=pytest.mark.slow)])
def test_many_requests_of_every_kind(main_gguf, draft_gguf, kernels, count):
    found = apply_load({"model": main_gguf, "draft": draft_gguf, "threads": 1}, count)
    assert found["outcomes"].keys() == {"right", "left", "odd body: 200", "odd body: 400"}
    assert (found["unfinished"], found["bugs"]) == (0, 0)
