"""Ollama's routes, through its own client."""

import ollama
import pytest

HI = [{"role": "user", "content": "Hi"}]
OPTIONS = {"num_predict": 24, "seed": 5, "temperature": 1.5, "num_ctx": 8192, "mirostat": 0}


@pytest.fixture
def expected(reference):
    return lambda **more: reference.generate("Hi", seed=5, temperature=1.5, max_tokens=24, **more)


def test_chat(clients, expected):
    whole = clients.ollama.chat(
        "main:latest", HI, options=OPTIONS, keep_alive="5m", think=True, logprobs=True
    )
    lines = [*clients.ollama.chat("main", HI, options=OPTIONS, stream=True)]
    assert "".join(line.message.content for line in lines) == whole.message.content == expected().text
    assert [line.done for line in lines] == [False] * (len(lines) - 1) + [True]
    assert (lines[-1].done_reason, lines[-1].eval_count, len(whole.logprobs)) == ("length", 24, 24)
    assert whole.prompt_eval_count == expected().prompt_tokens


def test_generate(clients, expected):
    def text(**more):
        return clients.ollama.generate("main", "Hi", options=OPTIONS, **more).response

    assert (text(system="Be brief."), text(raw=True)) == (
        expected(system="Be brief.").text,
        expected(raw=True).text,
    )
    assert (text(format={"const": "so"}).strip(), text(format="json")[0]) == ('"so"', "{")


def test_it_streams_unless_told_not_to_and_no_prompt_only_loads(clients):
    response = clients.http.post("/api/generate", json={"prompt": "Hi", "options": OPTIONS})
    assert (response.headers["content-type"], response.text.count("\n") > 2) == ("application/x-ndjson", True)
    loaded = [clients.ollama.generate("main"), *clients.ollama.chat("main", stream=True)]
    assert [one.done_reason for one in loaded] == ["load", "load"]


def test_models_are_described_with_the_servers_context(clients):
    (listed,) = clients.ollama.list().models
    shown = clients.ollama.show(listed.model)
    assert (listed.model, shown.modelinfo["llama.context_length"], "tools" in shown.capabilities) == (
        "main",
        1024,
        True,
    )
    assert clients.http.get("/api/version").json()["version"].count(".") == 2


@pytest.mark.parametrize(
    ("more", "word"),
    [
        ({"options": {"mirostat": 2}}, "options.mirostat"),
        ({"template": "{{ .Prompt }}"}, "template"),
        ({"context": [1, 2]}, "context"),
        ({"images": [b"x"]}, "images"),
        ({"system": "x" * 2000}, "context holds 1,024"),
    ],
)
def test_errors_have_ollamas_shape(clients, more, word):
    with pytest.raises(ollama.ResponseError) as caught:
        clients.ollama.generate("main", "Hi", **more)
    assert (caught.value.status_code, word in caught.value.error) == (400, True)
