"""all-MiniLM-L6-v2, downloaded and converted as a user's would be, against its ONNX export's vectors."""

import json
from contextlib import closing
from pathlib import Path

import numpy as np
import openai
import pytest

from lab.loopback_server import LoopbackServer
from tests.rigs.process import draftline
from tests.server.conftest import Clients

RECORDED = json.loads(Path(__file__).with_name("embeddings.json").read_text())
TEXTS = [one["text"] for one in RECORDED]


@pytest.fixture(scope="module")
def clients(real_models, main_gguf):
    options = "-m", main_gguf, "-t", 1, "--embedding-model", "sentence-transformers/all-MiniLM-L6-v2"
    with closing(LoopbackServer(*options)) as server, closing(Clients(server.url)) as made:
        yield made


def test_vectors_are_the_references_in_both_protocols(clients):
    answer = clients.openai.embeddings.create(model="any", input=TEXTS, encoding_format="float")
    vectors = [one.embedding for one in answer.data]
    for vector, recorded in zip(vectors, RECORDED, strict=True):
        assert np.dot(vector, recorded["times_10000"]) / 1e4 == pytest.approx(1, abs=0.001)
    assert answer.usage.prompt_tokens == sum(one["tokens"] for one in RECORDED)
    assert clients.ollama.embed("any", TEXTS).embeddings == vectors
    # The SDK asks for base64 by default, which its own model of the response forbids.
    lenient = clients.openai.with_options(_extra_kwargs={"_strict_response_validation": False})
    assert lenient.embeddings.create(model="any", input=TEXTS[1]).data[0].embedding == vectors[1]
    (short,) = clients.ollama.embed("any", TEXTS[0], dimensions=8).embeddings
    assert short == pytest.approx(vectors[0][:8] / np.linalg.norm(vectors[0][:8]))


def test_only_ollamas_protocol_cuts_a_long_text_and_says_so(clients):
    body = {"model": "any", "input": "word " * 600}
    with pytest.raises(openai.BadRequestError, match="602 tokens"):
        clients.openai.embeddings.create(**body)
    cut = clients.http.post("/api/embed", json=body)
    assert (cut.json()["prompt_eval_count"], "after 512" in cut.headers["x-draftline-ignored"]) == (512, True)
    assert clients.http.post("/api/embed", json=body | {"truncate": False}).status_code == 400


@pytest.mark.parametrize(
    "body", [{}, {"input": [99999]}, {"input": "\ud800"}, {"input": "a", "dimensions": 385}]
)
def test_bad_input_is_refused(clients, body):
    assert clients.http.post("/v1/embeddings", content=json.dumps(body)).status_code == 400


def test_a_model_that_writes_text_is_refused(main_gguf):
    done = draftline("serve", "-m", main_gguf, "--embedding-model", main_gguf, "--port", 0)
    assert (done.returncode, "is no embedding model" in done.stderr) == (2, True)
