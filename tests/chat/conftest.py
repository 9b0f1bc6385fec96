import json

import pytest


@pytest.fixture(autouse=True)
def data(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    return tmp_path / "data" / "draftline"


@pytest.fixture
def saved(data):
    """The chats that were saved by themselves, oldest first."""
    return lambda: [
        json.loads(path.read_text())
        for path in sorted(data.glob("chats/*"), key=lambda path: path.stat().st_mtime_ns)
    ]


@pytest.fixture
def chat(main_gguf, draft_gguf, kernels, tmp_path):
    """A grammar keeps the tiny model to text that reads back as the same tokens."""
    (tmp_path / "words.gbnf").write_text("root ::= [a-z]{2000}")
    models = ("-m", main_gguf, "-md", draft_gguf, "-t", 1)
    return ("chat", *models, "--seed", 3, "-n", 12, "--grammar", tmp_path / "words.gbnf")
