"""Where the manual shows an example's output, the default pair of real models must give that output."""

import os
import re
import subprocess
import sys
from contextlib import ExitStack, closing
from pathlib import Path

import pytest

from lab.loopback_server import LoopbackServer
from tests.rigs.process import SECONDS

ROOT = Path(__file__).parents[1]

NOT_REPEATABLE = {
    "draftline bench": "it shows speeds",
    "draftline chat": "it has no seed",
    "draftline check -m": "it describes the machine",
    "draftline ps": "it shows a process id",
    "draftline worker": "it describes the machine",
    "--show-drafts": "the planner goes by the machine's speed",
    '"rounds"': "the planner goes by the machine's speed",
}
SHOWN = [
    pytest.param(page, language, example, output, id=f"{page.stem}-{at}")
    for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))
    for at, (language, example, output) in enumerate(
        re.findall(r"(?ms)^```(sh|python)\n((?:(?!```).)*)^```\n\n```text\n(.*?)^```", page.read_text())
    )
    if not any(words in example for words in NOT_REPEATABLE)
]


def comparable(text):
    """Leaves out the summary, which goes to standard error, and the random ids of tool calls."""
    return re.sub(r"(?m)^\d+ tokens, [\d.]+ tokens/s.*|(?<=\"call_)\w+|\ufeff|\r", "", text).strip()


@pytest.mark.parametrize(("page", "language", "example", "output"), SHOWN)
def test_it_prints_what_the_manual_shows(real_models, tmp_path, monkeypatch, page, language, example, output):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))
    for name, text in re.findall(r"(?s)Here is `(\S+)`:\n\n```\w+\n(.*?)```", page.read_text()):
        (tmp_path / name).write_text(text)
    example = re.sub(r"(?m)^pipx .*", "", example)  # test_packaging.py installs it.
    with ExitStack() as running:
        if "http://127.0.0.1:8080" in example:
            server = running.enter_context(closing(LoopbackServer()))
            example = example.replace("http://127.0.0.1:8080", str(server.client.base_url).rstrip("/"))
        command = [sys.executable, "-c", example] if language == "python" else ["bash", "-ec", example]
        done = subprocess.run(command, cwd=tmp_path, input=b"", capture_output=True, timeout=4 * SECONDS)
    assert comparable(done.stdout.decode()) == comparable(output), done.stderr.decode()
