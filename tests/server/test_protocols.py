"""Every route of the real command, through the official SDKs, against what the engine itself gives."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import anthropic
import openai
import pytest
from pydantic import BaseModel

from draftline import Engine
from tests.rigs import tiny
from tests.rigs.process import json_of

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # As the SDK calls /v1/completions.

HI = [{"role": "user", "content": "Hi"}]
CHAT = {"model": "any", "messages": HI, "max_tokens": 24}


class Verdict(BaseModel):
    mood: Literal["good", "bad"]
    sure: bool


@pytest.fixture
def expected(reference):
    return reference.generate("Hi", seed=1, max_tokens=24)


def test_chat_completions(clients, expected):
    create = clients.openai.chat.completions.create
    whole, chunks = create(**CHAT), [*create(**CHAT, stream=True, stream_options={"include_usage": True})]
    assert whole.choices[0].message.content == expected.text
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks[:-1]) == expected.text
    assert whole.choices[0].finish_reason == chunks[-2].choices[0].finish_reason == "length"
    usage, timings = chunks[-1].usage, chunks[-1].timings
    assert (usage.prompt_tokens, usage.completion_tokens) == (expected.prompt_tokens, 24)
    assert usage.prompt_tokens_details.cached_tokens == timings["cache_n"] == expected.prompt_tokens - 1
    assert usage.completion_tokens_details.accepted_prediction_tokens == timings["draft_n_accepted"] > 0


@pytest.mark.parametrize("stream", [False, True])
def test_choices_have_the_seeds_that_follow_and_each_its_logprobs(clients, reference, stream):
    options = CHAT | {"n": 3, "seed": 7, "logprobs": True, "top_logprobs": 2}
    answer = clients.openai.chat.completions.create(**options, stream=stream)
    choices = [choice for chunk in answer for choice in chunk.choices] if stream else answer.choices
    for at in range(3):
        reply = reference.generate("Hi", seed=7 + at, max_tokens=24, logprobs=2)
        found = [
            entry
            for choice in choices
            if choice.index == at and choice.logprobs
            for entry in choice.logprobs.content
        ]
        assert [entry.bytes for entry in found] == [
            [token] if token < 256 else [*b"~~"] for token in reply.tokens
        ]
        assert [entry.top_logprobs[1].logprob for entry in found] == [
            one["top"][1]["logprob"] for one in reply.logprobs
        ]


@pytest.mark.parametrize("stop", [[], ["abcd!"]], ids=["free", "held back"])
@pytest.mark.parametrize("route", ["chat/completions", "completions", "responses"])
def test_streamed_logprobs_come_with_their_own_text(clients, route, stop):
    """A stop string holds back `abcd`. Responses has none, so there only the bytes of é are held back."""
    fields = {
        "chat/completions": {"messages": HI, "logprobs": True, "stop": stop, "grammar": 'root ::= "xabcdéy"'},
        "completions": {"prompt": "Hi", "logprobs": 1, "stop": stop, "grammar": 'root ::= "xabcdéy"'},
        "responses": {
            "input": "Hi",
            "top_logprobs": 1,
            "text": {"format": {"type": "json_schema", "schema": {"const": "xabcdéy"}}},
        },
    }[route]
    lines = clients.http.post(f"/v1/{route}", json=fields | {"stream": True}).text.split("\n")
    pairs = []
    for event in (json.loads(line[6:]) for line in lines if line.startswith("data: {")):
        choice = event.get("choices", [{}])[0]
        if event.get("type") == "response.output_text.delta":
            pairs.append((event["delta"], [one["token"] for one in event["logprobs"]]))
        elif "text" in choice:
            pairs.append((choice["text"], choice["logprobs"]["tokens"]))
        elif choice.get("logprobs"):
            tokens = [one["token"] for one in choice["logprobs"]["content"]]
            pairs.append((choice["delta"].get("content", ""), tokens))
    expected = [(letter, ["\ufffd"] * 2 if letter == "é" else [letter]) for letter in "xabcdéy"]
    assert [pair for pair in pairs if pair not in (("", []), ('"', ['"']))] == expected


def test_stop_bias_and_prediction(clients, reference):
    letters = {str(token): 30 for token in b"abcdefgh"}
    text = reference.generate("Hi", seed=1, max_tokens=24, logit_bias=letters).text

    def create(**options):
        return clients.openai.chat.completions.create(**CHAT, logit_bias=letters, **options).choices[0]

    assert create(prediction={"type": "content", "content": text}).message.content == text
    stopped = create(stop=[text[10:13]])
    assert (stopped.message.content, stopped.finish_reason) == (text.partition(text[10:13])[0], "stop")
    message = clients.anthropic.messages.create(
        **CHAT, stop_sequences=[text[10:13]], extra_body={"logit_bias": letters}
    )
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", text[10:13])


def test_structured_output_in_each_protocol(clients):
    long = CHAT | {"max_tokens": 300}
    parsed = [
        clients.openai.chat.completions.parse(**long, response_format=Verdict).choices[0].message.parsed,
        clients.openai.responses.parse(model="any", input="Hi", text_format=Verdict).output_parsed,
        clients.anthropic.messages.parse(**long, output_format=Verdict).parsed_output,
    ]
    assert isinstance(parsed[0], Verdict)
    assert parsed == [parsed[0]] * 3
    any_object = clients.openai.chat.completions.create(**CHAT, response_format={"type": "json_object"})
    assert any_object.choices[0].message.content.startswith("{")


def test_completions(clients, reference):
    create, texts = clients.openai.completions.create, ["Once", "Twice"]
    right = [reference.generate(text, raw=True, seed=1, max_tokens=12).text for text in texts]
    assert [one.text for one in create(model="any", prompt=texts, max_tokens=12).choices] == right
    assert create(model="any", prompt=[tiny.BOS, *b"Once"], max_tokens=12).choices[0].text == right[0]
    assert create(model="any", prompt="Once", max_tokens=12, echo=True).choices[0].text == "Once" + right[0]
    assert (
        len(create(model="any", prompt="Once", max_tokens=12, logprobs=2).choices[0].logprobs.top_logprobs)
        == 12
    )
    # The SDK's own model forbids the null finish_reason that every server sends before the last chunk.
    lenient = clients.openai.with_options(_extra_kwargs={"_strict_response_validation": False})
    chunks = [*lenient.completions.create(model="any", prompt="Once", max_tokens=12, stream=True)]
    assert "".join(chunk.choices[0].text for chunk in chunks) == right[0]
    assert (
        openai.types.Completion.model_validate(chunks[-1].model_dump()).choices[0].finish_reason == "length"
    )


@pytest.mark.parametrize("stream", [False, True])
def test_an_echo_has_the_logprobs_that_the_prompt_had_as_an_answer(clients, reference, stream):
    """It spans several passes, and its start is in the cache by the second time."""
    letters = dict.fromkeys(b"abcdefgh", 30)
    written = reference.generate("Once", raw=True, seed=1, max_tokens=600, logprobs=2, logit_bias=letters)
    prompt = [tiny.BOS, *b"Once", *written.tokens]
    body = {"prompt": [prompt, prompt[:300]], "echo": True, "logprobs": 2, "max_tokens": 1, "stream": stream}
    text = clients.http.post("/v1/completions", json=body).text
    events = [json.loads(line.removeprefix("data: ")) for line in text.split("\n") if "{" in line]
    for at, length in enumerate([len(prompt), 300]):
        first = next(one for event in events for one in event["choices"] if one["index"] == at)
        found = first["logprobs"]["token_logprobs"]
        assert (found[0], found[5:length]) == (
            None,
            [one["logprob"] for one in written.logprobs][: length - 5],
        )
        assert first["text"].startswith("Once" + written.text[: length - 5])
        assert first["logprobs"]["top_logprobs"][0] is None
    only = {"prompt": "Once", "echo": True, "logprobs": 0, "max_tokens": 0}
    (choice,) = clients.http.post("/v1/completions", json=only).json()["choices"]
    assert (choice["text"], choice["logprobs"]["tokens"]) == ("Once", ["", *"Once"])


def test_a_suffix_is_put_between_the_models_own_tokens(served, tmp_path):
    gaps = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
    model = tiny.write_gguf(tmp_path / "m.gguf", vocabulary=[*tiny.tokens(), *gaps])
    with Engine(model=model, seed=1, max_tokens=8, threads=1) as engine, served(engine) as clients:
        answer = clients.openai.completions.create(model="any", prompt="def f(", suffix="):")
        right = engine.generate(f"{gaps[0]}def f({gaps[1]}):{gaps[2]}", raw=True).text
        assert answer.choices[0].text == right

        def infill(**more):
            body = {"input_prefix": "def", "prompt": " f(", "input_suffix": "):", "samplers": ["infill"]}
            return clients.http.post("/infill", json=body | more)

        assert (infill().json()["content"], infill().json()["stop_type"]) == (right, "limit")
        events = [json.loads(line[6:]) for line in infill(stream=True).text.split("\n\n") if line]
        assert ("".join(one["content"] for one in events), events[-1]["stop"]) == (right, True)
        ahead = infill(n_predict=0, input_extra=[{"filename": "a.py", "text": "x = 1"}]).json()
        assert (ahead["content"], ahead["tokens_evaluated"]) == ("", events[-1]["tokens_evaluated"] + 11)


def test_llama_servers_tokens_and_properties(clients):
    def post(route, **body):
        return clients.http.post(route, json=body).json()

    assert post("/tokenize", content="é<|im_end|>") == {"tokens": [*"é".encode(), tiny.IM_END]}
    pieces = post("/tokenize", content="<é", add_special=True, parse_special=False, with_pieces=True)[
        "tokens"
    ]
    assert [one["piece"] for one in pieces] == ["<|bos|>", "<", [195], [169]]
    assert post("/detokenize", tokens=[*"é".encode(), tiny.IM_END]) == {"content": "é<|im_end|>"}
    assert all("error" in post("/detokenize", tokens=[one]) for one in (-1, 9999, "a"))
    props = clients.http.get("/props").json()
    assert (props["default_generation_settings"]["n_ctx"], props["chat_template"]) == (1024, tiny.TEMPLATE)


def test_responses(clients, expected):
    options = {"model": "any", "input": "Hi", "max_output_tokens": 24}
    whole = clients.openai.responses.create(**options, include=["message.output_text.logprobs"])
    events = [*clients.openai.responses.create(**options, stream=True)]
    assert whole.output_text == events[-1].response.output_text == expected.text
    assert (
        "".join(event.delta for event in events if event.type == "response.output_text.delta")
        == expected.text
    )
    assert [event.sequence_number for event in events] == [*range(len(events))]
    assert (whole.status, events[-1].type, len(whole.output[0].content[0].logprobs)) == (
        "incomplete",
        "response.incomplete",
        24,
    )
    assert (
        clients.openai.responses.input_tokens.count(model="any", input="Hi").input_tokens
        == whole.usage.input_tokens
    )


def test_messages(clients, expected):
    whole = clients.anthropic.messages.create(**CHAT)
    with clients.anthropic.messages.stream(**CHAT) as stream:
        assert "".join(stream.text_stream) == whole.content[0].text == expected.text
        usage = stream.get_final_message().usage
    assert (whole.stop_reason, usage.output_tokens) == ("max_tokens", 24)
    assert usage.input_tokens + usage.cache_read_input_tokens == expected.prompt_tokens
    too_long = [{"role": "user", "content": "Hi" + "!" * 50_000}]
    assert (
        clients.anthropic.messages.count_tokens(model="any", messages=too_long).input_tokens
        == expected.prompt_tokens + 50_000
    )


def test_models_health_and_metrics(clients, server):
    assert [one.id for one in (*clients.openai.models.list(), *clients.anthropic.models.list())] == [
        "main"
    ] * 2
    assert clients.openai.models.retrieve("main").id == clients.anthropic.models.retrieve("main").id
    assert clients.http.get("/health").json() == {"status": "ok"}
    asked = [("HEAD", "/health"), ("GET", "/models/a/b"), ("GET", "/v1/messages/"), ("GET", "/v1x/models")]
    assert [clients.http.request(*one).status_code for one in asked] == [200, 200, 405, 404]
    before = server.metrics["generated_tokens_total"]
    clients.openai.chat.completions.create(**CHAT)
    assert server.metrics["generated_tokens_total"] == before + 24
    assert server.metrics['responses_total{route="/v1/chat/completions",status="200"}'] >= 1


def test_eight_clients_at_once_each_get_the_text_of_run(clients, reference, main_gguf, draft_gguf):
    def ask(at):
        options = CHAT | {"messages": [{"role": "user", "content": f"Question {at}"}], "max_tokens": 200}
        return clients.openai.chat.completions.create(**options, seed=at).choices[0].message.content

    alone = [
        reference.generate(f"Question {at}", seed=at, max_tokens=200, strategy="off").text for at in range(8)
    ]
    with ThreadPoolExecutor(8) as pool:
        assert [*pool.map(ask, range(8))] == alone
    run = ("run", "Question 0", "-m", main_gguf, "-md", draft_gguf, "-t", 1, "--no-save")
    assert json_of(*run, "--seed", 0, "-n", 200)["text"] == alone[0]


IMAGE = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "http://example.invalid"}}]}]


@pytest.mark.parametrize(
    ("route", "fields", "word"),
    [
        ("chat/completions", {"mirostat": 2}, "mirostat"),
        ("chat/completions", {"modalities": ["audio"]}, "modalities"),
        ("chat/completions", {"temperature": -1}, "temperature must be a number from 0"),
        ("chat/completions", {"max_completion_tokens": 0}, "max_completion_tokens"),
        ("chat/completions", {"n": 0}, "n must"),
        ("chat/completions", {"logit_bias": {"999": 1}}, "logit_bias"),
        ("chat/completions", {"logit_bias": {"1+1 2": 1}}, "logit_bias"),
        ("chat/completions", {"logit_bias": "1+1 2+1"}, "logit_bias"),
        ("chat/completions", {"messages": IMAGE}, "image_url"),
        ("chat/completions", {"response_format": {"type": "yaml"}}, "response_format.type"),
        ("chat/completions", {"chat_template_kwargs": [1]}, "chat_template_kwargs"),
        ("chat/completions", {"grammar": r'root ::= "\x00"'}, "no token for"),
        ("completions", {"messages": None, "prompt": "a", "suffix": "b"}, "suffix"),
        ("completions", {"messages": None, "prompt": [999]}, "no token"),
        ("completions", {"messages": None, "prompt": "a", "best_of": 3}, "best_of"),
        ("responses", {"messages": None, "input": "a", "previous_response_id": "r"}, "previous_response_id"),
        ("responses", {"messages": None, "input": [{"type": "item_reference", "id": "x"}]}, "input[0].id"),
        (
            "messages",
            {"messages": [{"role": "user", "content": [{"type": "image"}]}]},
            "content[0].type image",
        ),
        ("messages", {"mcp_servers": [{}]}, "mcp_servers"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_honoured_is_a_400_that_names_it(clients, route, fields, word):
    response = clients.http.post(f"/v1/{route}", json={"messages": HI} | fields)
    assert (response.status_code, response.json()["error"]["type"]) == (400, "invalid_request_error")
    assert word in response.json()["error"]["message"]
    assert ("type" in response.json()) == (route == "messages")


def test_errors_reach_the_sdks_as_their_own(clients):
    too_long = CHAT | {"messages": [{"role": "user", "content": "x" * 2000}]}
    with pytest.raises(openai.BadRequestError) as caught:
        clients.openai.chat.completions.create(**too_long, stream=True)
    assert caught.value.code == "context_length_exceeded"
    assert "This model's maximum context length is 1024 tokens." in caught.value.message
    words = r"prompt is too long: 20\d\d tokens > 1023 maximum [^,]*--ctx-size"
    with pytest.raises(anthropic.BadRequestError, match=words):
        clients.anthropic.messages.create(**too_long)
    body = {"input": too_long["messages"], "stream": True}
    last = json.loads(clients.http.post("/v1/responses", json=body).text.rpartition("data: ")[2])
    assert (last["type"], last["response"]["error"]["code"]) == ("response.failed", "context_length_exceeded")
    with pytest.raises(openai.NotFoundError, match="/v1/chat/completions"):
        clients.openai.moderations.create(input="a")
    with pytest.raises(openai.BadRequestError, match="--embedding-model"):
        clients.openai.embeddings.create(model="any", input="a")
    with pytest.raises(openai.APIError, match="no token for"):
        [
            *clients.openai.chat.completions.create(
                **CHAT, stream=True, extra_body={"grammar": r'root ::= "a\x00"'}
            )
        ]


def test_a_request_cannot_name_a_file(clients, tmp_path):
    (grammar := tmp_path / "g.gbnf").write_text('root ::= "from a file"')
    (schema := tmp_path / "s.json").write_text(json.dumps({"const": "from a file"}))
    for fields in (
        {"grammar": str(grammar)},
        {"json_schema": str(schema)},
        {"json_schema": {"$ref": schema.as_uri()}},
        {"tools": str(schema)},
        {"chat_template": str(grammar)},
        {"lora": str(grammar)},
    ):
        response = clients.http.post("/v1/chat/completions", json=CHAT | fields)
        assert (response.status_code, "from a file" in response.text) == (400, False)
    assert clients.openai.chat.completions.create(**CHAT | {"model": "owner/repo:Q8_0"}).model == "main"


CUT_CALL = [
    {"role": "assistant", "tool_calls": [{"id": "c", "function": {"name": "f", "arguments": '{"a": "Li'}}]},
    {"role": "tool", "content": None},
]


@pytest.mark.parametrize(
    "fields",
    [
        {"seed": -5},
        {"seed": 2**63},
        {"keep_alive": "5m", "plugins": [], "logit_bias": [], "reasoning": {"effort": "low"}},
        {"messages": [*HI, *CUT_CALL]},
    ],
)
def test_what_real_clients_send_is_accepted(clients, fields):
    response = clients.http.post("/v1/chat/completions", json=CHAT | fields)
    assert response.status_code == 200, response.text


def test_a_schema_goes_on_from_the_assistants_own_start(clients):
    def ask(start):
        messages = [*HI, {"role": "assistant", "content": start}]
        fields = {"messages": messages, "json_schema": Verdict.model_json_schema(), "max_tokens": 200}
        return clients.http.post("/v1/chat/completions", json=fields)

    start = '{"mood": "b'
    assert (
        Verdict.model_validate_json(start + ask(start).json()["choices"][0]["message"]["content"]).mood
        == "bad"
    )
    assert ask("Sure!").status_code == 400
