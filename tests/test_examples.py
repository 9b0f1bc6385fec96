"""The shell and Python examples of the README and the manual, each page from top to bottom.

Every profile and model that they name is a tiny one here.
"""

import os
import re
import shlex
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from draftline.errors import CUT_SHORT
from tests.rigs.peer import PEER
from tests.rigs.process import draftline

ROOT = Path(__file__).parents[1]

NOT_RUN = {
    "pipx ": "test_packaging.py installs it",
    "pip ": "test_packaging.py installs it",
    "uv ": "test_packaging.py installs it",
    "scripts/test": "it is what runs this",
    "scripts/wheels ": "it builds llama.cpp",
    "scripts/bench fresh": "it needs the real peers",
    "draftline bench --report": "it may write 10 GB, and test_machine_report.py runs it",
    "ssh ": "it needs a second machine",
}
FILES = {
    "report.txt": "The pump failed on Monday.\n",
    "prompt.txt": "Hi\n",
    "prompts.txt": "One\nTwo\n",
    "one-message-a-line.txt": "One\nTwo\n",
    "a.py": "def a(x):\n    return x\n",
    "parser.py": "def parse(text):\n    return text\n",
    "reviews.csv": "sku,text,rating\nA1,Arrived broken.,1\n",
    "label.json": '{"properties": {"good": {"type": "boolean"}}, "required": ["good"]}',
}


def examples(page):
    for language, text in re.findall(r"(?ms)^```(sh|python)\n(.*?)^```", page.read_text()):
        commands = [text] if language == "python" else re.split(r"(?<!\\)\n", text.strip())
        yield from ((language, one) for one in commands if not one.startswith(tuple(NOT_RUN)))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return str(probe.getsockname()[1])


@pytest.fixture
def home(tmp_path, hub, main_gguf, draft_gguf, kernels, monkeypatch):
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    for name in ("main", "big-Q4_K_M", "Qwen3.5-9B-Q4_K_M", "Mistral-Small-24B-Q4_K_M"):
        (tmp_path / f"{name}.gguf").symlink_to(main_gguf)
    for name in ("draft", "eagle3-big-Q8_0"):
        (tmp_path / f"{name}.gguf").symlink_to(draft_gguf)
    for repo in (
        "owner/repo",
        *(f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("1.7B", "360M", "135M")),
    ):
        hub.add(repo, {"m-Q8_0.gguf": main_gguf, "m-Q4_K_M.gguf": main_gguf})
    (personal := tmp_path / "config/draftline/profiles").mkdir(parents=True)
    for profile in (ROOT / "profiles").glob("*.toml"):
        text = f'extends = "{profile.stem}"\nmodel = "{main_gguf}"\ndraft = "{draft_gguf}"\n'
        text += "ctx-size = 2048\nmax-tokens = 12\n"
        (personal / profile.name).write_text(text)
    (tools := tmp_path / "bin").mkdir()
    (tools / "llama-server").write_text(f"#!{sys.executable}\nimport sys; sys.argv[1] = 'peer.log'\n{PEER}")
    (tools / "llama-server").chmod(0o755)
    (tmp_path / "scripts").mkdir()
    (tmp_path / "scripts/run").write_text(f'#!/bin/sh\nexec {ROOT}/scripts/run "$@"\n')
    (tmp_path / "scripts/run").chmod(0o755)
    subprocess.run(
        "git init -q . && git add a.py && echo '# More.' >> a.py", shell=True, cwd=tmp_path, check=True
    )
    for kind in ("config", "data"):
        monkeypatch.setenv(f"XDG_{kind.upper()}_HOME", str(tmp_path / kind))
    return tmp_path


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda path: path.name
)
def test_every_example_runs(page, home):
    ports = {"8080": free_port(), "50052": free_port()}
    path = f"{home / 'bin'}:{Path(sys.executable).parent}:{os.environ['PATH']}"
    shell = {"cwd": home, "env": os.environ | {"PATH": path, "KEY": "sesame"}}
    with ExitStack() as running:
        for language, example in examples(page):
            text = re.sub("|".join(ports), lambda usual: ports[usual[0]], example)
            if listener := re.match(r"draftline (serve|worker)\b([^#]*)", text):
                usual = "8080" if listener[1] == "serve" else "50052"
                ports[usual] = free_port()
                words = f"exec {listener[0]} --host 127.0.0.1 --port {ports[usual]}"
                process = running.enter_context(
                    subprocess.Popen(["bash", "-c", words], **shell, stdout=subprocess.PIPE)
                )
                running.callback(process.terminate)
                assert ports[usual].encode() in process.stdout.readline(), example
                continue
            typed = b"y\n" if re.match(r"draftline (chat|\w+ rm)", text) else b""
            if text.startswith("draftline ") and not re.search(r"[|<>$&*~\\]|llama-server", text):
                done = draftline(
                    *shlex.split(text, comments=True)[1:], stdin=typed, cwd=home
                )  # It is faster.
            else:
                program = [sys.executable] if language == "python" else ["bash", "-o", "pipefail"]
                done = draftline("-c", text, program=program, stdin=typed, **shell)
            is_cut = done.returncode == CUT_SHORT and "cut short" in done.stderr  # Answers have 12 tokens.
            assert done.returncode == 0 or is_cut, f"{example}\n{done.stderr}"
            assert '"error"' not in done.stdout, example
