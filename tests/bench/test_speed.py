import json
import shlex
import sys
from dataclasses import dataclass

import pytest

from draftline import InputError
from draftline.bench.compare import Ratio, compare
from draftline.bench.prompts import read_prompts
from draftline.bench.systems import Sample
from tests.rigs.process import assert_refused, draftline, json_of

BENCH = (sys.executable, "-m", "draftline.bench", "speed")

PEER = """
import http.server, json, sys
log, host, port = sys.argv[1], sys.argv[-3], int(sys.argv[-1])

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self, body=b""):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(body)

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        with open(log, "a") as file:
            print(json.dumps(request | {"model": sys.argv[2]}), file=file)
        timings = {"prompt_n": 30, "prompt_ms": 2000, "predicted_ms": 500}
        self.do_GET(json.dumps({"tokens": [1] * 11, "timings": timings}).encode())

http.server.HTTPServer((host, port), Handler).serve_forever()
"""


@dataclass
class Scripted:
    name: str
    seconds: dict
    order: list

    def run(self, prompt):
        self.order.append(f"{self.name}{prompt[0]}")
        tokens = [7 if self.name == "y" and prompt == "b" else 0] * 11
        return Sample(tokens, 100, 4 if self.name == "y" else 1, self.seconds.get(prompt, 99))

    def peak_memory(self):
        return None


def test_systems_are_interleaved_and_ratios_match_a_count_by_hand():
    order = []
    systems = [Scripted("x", {"a": 1, "b": 3}, order), Scripted("y", {"a": 4, "b": 6}, order)]
    ours, theirs = compare(systems, ["a", "b"], lambda done, total: None)
    assert order == ["xS", "yS", "ya", "xa", "xb", "yb"]
    assert (ours.tokens_per_second, ours.speed_up) == (5, Ratio(1, 1, 1))
    assert (theirs.tokens_per_second, theirs.speed_up) == (2, Ratio(2.5, 2, 4))
    assert (theirs.prompt_speed_up, theirs.same_tokens) == (Ratio(4, 4, 4), 1)


def test_a_peer_is_started_and_asked_what_draftline_is_asked(tmp_path, main_gguf, draft_gguf, engine):
    (tmp_path / "prompts.txt").write_text("One\nTwo\n")
    peer = "mock=" + shlex.join([sys.executable, "-c", PEER, str(tmp_path / "log"), "{model}"])
    arguments = (tmp_path / "prompts.txt", "-m", main_gguf, "-md", draft_gguf, "--temp", 0, "--peer", peer)
    fixed, off, mock = json_of(*arguments, program=BENCH)
    assert (fixed["name"], off["name"], off["same_tokens"]) == ("draftline fixed", "draftline off", 2)
    assert (mock["tokens_per_second"], mock["prompt_tokens_per_second"], mock["same_tokens"]) == (20, 15, 0)
    assert mock["speed_up"]["overall"] == pytest.approx(fixed["tokens_per_second"] / 20)

    asked = json.loads((tmp_path / "log").read_text().splitlines()[-1])
    assert (asked["prompt"], asked["model"]) == (engine.tokenize("Two"), str(main_gguf))
    assert (asked["n_predict"], asked["temperature"], asked["cache_prompt"]) == (96, 0, False)
    assert "Against the fastest peer, mock: " in draftline(*arguments, "-n", 4, program=BENCH).stdout


def test_a_peer_that_dies_is_quoted(tmp_path, main_gguf, kernels):
    (tmp_path / "prompts.txt").write_text("One")
    peer = "mock=" + shlex.join([sys.executable, "-c", "raise SystemExit('bad flag')"])
    done = draftline(tmp_path / "prompts.txt", "-m", main_gguf, "--peer", peer, program=BENCH)
    assert_refused(done, "mock", "bad flag", status=1)


def test_prompt_files(tmp_path):
    path = tmp_path / "p.jsonl"
    path.write_text('{"id": 1, "prompt": "a\\nb"}\r\n\r\n{"Prompt": "c"}', encoding="utf-16")
    assert read_prompts(path) == ["a\nb", "c"]
    path.write_text('{"prompt": "a"}\n\n{"text": "c"}')
    with pytest.raises(InputError, match="Line 3"):
        read_prompts(path)
