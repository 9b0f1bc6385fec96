"""A benchmark's prompts: built in, JSON Lines with a `prompt` field, or plain text with one a line."""

import json
import tomllib
from pathlib import Path
from typing import NamedTuple

from draftline.errors import InputError
from draftline.text.files import read_text

_MAX_BYTES = 16 * 2**20


class Case(NamedTuple):
    prompt: str
    kind: str = ""


def built_in() -> list[Case]:
    table = tomllib.loads(Path(__file__).with_name("prompts.toml").read_text(encoding="utf-8"))
    return [Case(prompt.strip(), kind) for kind, prompt in table.items()]


def read_prompts(path: Path) -> list[Case]:
    lines = read_text(path, "prompt file", _MAX_BYTES).split("\n")
    rows = [(number, line.strip()) for number, line in enumerate(lines, 1) if line.strip()]
    if not rows:
        raise InputError(f"The prompt file {path} is empty: write one prompt a line.")
    if path.suffix.lower() not in (".jsonl", ".json") and not rows[0][1].startswith("{"):
        return [Case(line) for _, line in rows]
    return [_case(line, f"Line {number} of {path}") for number, line in rows]


def _case(line: str, where: str) -> Case:
    try:
        fields = [(key.strip().lower(), value) for key, value in json.loads(line).items()]
    except (ValueError, AttributeError, RecursionError):
        fields = []
    prompts = [value for key, value in fields if key == "prompt"]
    if len(prompts) != 1 or not isinstance(prompts[0], str) or not prompts[0].strip():
        raise InputError(f'{where} has no prompt: write each line as {{"prompt": "..."}}.')
    return Case(prompts[0], str(dict(fields).get("category") or ""))
