"""The commands, as processes that find the GPU by themselves."""

import json
from contextlib import closing

import numpy as np
import pytest

from draftline import Engine
from draftline.storage import sockets
from lab.loopback_server import LoopbackServer
from lab.loopback_workers import LoopbackWorker
from tests.rigs.process import draftline, json_of
from tests.server.test_embeddings import RECORDED

ASKED = "--temp", 0, "-n", 24


@pytest.fixture(scope="module")
def pair(main_gguf, draft_gguf):
    return "-m", main_gguf, "-md", draft_gguf, "--draft-max", 3


@pytest.fixture(scope="module")
def assert_answers(main_gguf, assert_plain):
    with Engine(model=main_gguf) as engine:
        yield lambda prompt, tokens: assert_plain(main_gguf, engine.tokenize(prompt), tokens)


def test_check_names_the_gpu(pair, gpu):
    found = json_of("check", *pair[:4])
    (device,) = (one for one in found["checks"] if one["name"] == "device")
    assert (device["status"], f"3 on {gpu.label}" in device["reason"]) == ("ok", True)


def test_a_warm_model_stays_on_the_gpu(pair, assert_answers):
    try:
        replies = [json_of("run", "Hi", *pair, *ASKED, "--keep-alive", "1m") for _ in range(2)]
        (row,) = json_of("ps")
    finally:
        sockets.ask_all("stop")
    assert row["memory_bytes"] > 10**7  # The weights take two megabytes, and the GPU's working memory more.
    for reply in replies:
        assert_answers("Hi", reply["tokens"])
    assert replies[0]["cached_tokens"] == 0 < replies[1]["cached_tokens"]


def test_a_batch(pair, assert_answers, tmp_path):
    (rows := tmp_path / "rows.txt").write_text("\n".join(prompts := ["One", "Two words", "And three more"]))
    done = draftline("batch", rows, "-o", results := tmp_path / "results.jsonl", *pair, *ASKED)
    assert done.returncode == 0, done.stderr
    for prompt, line in zip(prompts, results.read_text().splitlines(), strict=True):
        assert_answers(prompt, json.loads(line)["tokens"])


def test_the_server_answers_and_embeds(pair, real_models, assert_answers, gpu):
    embedder = "--embedding-model", "sentence-transformers/all-MiniLM-L6-v2"
    with closing(LoopbackServer(*pair, *embedder, "-c", 1024, "-v")) as server:
        asked = {"messages": [{"role": "user", "content": "Hi"}], "temperature": 0, "max_tokens": 24}
        (choice,) = server.client.post("/v1/chat/completions", json=asked).json()["choices"]
        (embedded,) = server.client.post("/v1/embeddings", json={"input": RECORDED[0]["text"]}).json()["data"]
        assert "offloaded 3/3 layers" in server.log
    assert choice["message"]["content"] == json_of("run", "Hi", *pair, *ASKED)["text"]
    assert np.dot(embedded["embedding"], RECORDED[0]["times_10000"]) / 1e4 == pytest.approx(1, abs=0.002)


def test_a_worker_lends_it(pair, assert_answers):
    with closing(LoopbackWorker()) as worker:
        reply = json_of("run", "Hi", *pair, *ASKED, "--rpc", worker.address, "-ts", "1,1")
    assert_answers("Hi", reply["tokens"])


def test_the_report(pair, gpu, tmp_path):
    report = json_of("bench", "--report", tmp_path / "r.md", *pair[:4])
    assert ([*report["machine"]["gpus"]], report["main"]["layers_on_gpu"]) == ([gpu.label], 3)
    assert (report["costs"]["by_threads"], report["text"]["repeatable"]) == ({}, False)
    assert "ms after another width" in (text := (tmp_path / "r.md").read_text())
    assert "DIFFERENT" not in text
