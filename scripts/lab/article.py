"""`scripts/bench article`: the article's set-up from download to answer, with its names and shapes.

The weights are random and come from a Hub on the loopback interface, so this shows that everything fits
together and what it costs. It says nothing of how well the real 1B drafts for the real 8B.
"""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

import typer

from draftline.bench.random_weights import write_random
from draftline.commands.terminal.reporter import TerminalReporter
from draftline.errors import RunError
from lab.loopback_hub import LoopbackHub
from lab.random_model import SHAPES

_MODELS = {"Meta-Llama-3.1-8B-Instruct": "llama-3.1-8b", "Llama-3.2-1B-Instruct": "llama-3.2-1b"}

# Random weights never reach the profile's p-min of 0.9, so two runs set it to 0 to have drafts to verify.
_RUNS = {
    "article": [],
    "article, p-min 0": ["--draft-p-min", "0"],
    "auto": ["--strategy", "auto", "--draft-p-min", "0"],
    "off": ["--strategy", "off"],
}


def article(
    tiny: Annotated[bool, typer.Option("--tiny", help="A few megabytes, in place of 20 GB of disk.")] = False,
    tokens: Annotated[int, typer.Option(min=1, help="In each answer.")] = 24,
) -> None:
    """Run `check` and `run` with `-P article`, and compare the answer with plain decoding."""
    with tempfile.TemporaryDirectory() as scratch, closing(LoopbackHub()) as hub:
        for name, shape_name in _MODELS.items():
            shape, path = SHAPES[shape_name], Path(scratch, f"{name}-Q8_0.gguf")
            if tiny:
                shape = replace(
                    shape,
                    layers=shape.layers // 16,
                    width=256,
                    hidden=512,
                    heads=4,
                    kv_heads=1,
                    vocabulary=2000,
                )
            with TerminalReporter().progress(f"Writing {path.name}"):
                write_random(path, shape, "Q8_0")
            hub.add(f"bartowski/{name}-GGUF", {path.name: path})
        own = {
            "HF_ENDPOINT": hub.url,
            "HF_HOME": scratch,
            "XDG_CONFIG_HOME": scratch,
            "NO_PROXY": "127.0.0.1",
        }
        environment = {name: value for name, value in os.environ.items() if not name.startswith("HF_")} | own

        verdict = _draftline(["check"], environment)["verdict"]
        result = {"check": verdict, "downloaded_by_check": hub.downloads(), "runs": (runs := {})}
        asked = ["run", "Why is the sky blue?", "-n", str(tokens), "--seed", "1", "--no-save"]
        replies = {name: _draftline([*asked, *options], environment) for name, options in _RUNS.items()}
        for name, reply in replies.items():
            runs[name] = {field: reply[field] for field in ("drafted", "tokens_per_second", "peak_bytes")}
            runs[name]["same_as_off"] = reply["tokens"] == replies["off"]["tokens"]
        print(json.dumps(result | {"downloaded": hub.downloads()}, indent=2))
    if not all(run["same_as_off"] for run in runs.values()):
        raise RunError("An answer differs from that of plain decoding: please report this.")


def _draftline(arguments: list[str], environment: dict[str, str]) -> dict[str, Any]:
    """Run draftline. Returns its JSON output, plus its peak resident memory, mapped weights included."""
    command = [sys.executable, "-m", "draftline", *arguments, "-P", "article", "--json"]
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, env=environment
    ) as child:
        assert child.stdout
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        raise RunError(f"`draftline {arguments[0]}` failed: see its message above.")
    return {**json.loads(output), "peak_bytes": usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)}
