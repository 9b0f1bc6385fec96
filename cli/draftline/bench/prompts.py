"""Read a benchmark's prompts: JSON Lines with a `prompt` field, or plain text with one a line."""

import json
from pathlib import Path

from draftline.errors import InputError
from draftline.text.files import read_text

_MAX_BYTES = 16 * 2**20


def read_prompts(path: Path) -> list[str]:
    lines = read_text(path, "prompt file", _MAX_BYTES).split("\n")
    rows = [(number, line.strip()) for number, line in enumerate(lines, 1) if line.strip()]
    if not rows:
        raise InputError(f"The prompt file {path} is empty: write one prompt a line.")
    if path.suffix.lower() not in (".jsonl", ".json") and not rows[0][1].startswith("{"):
        return [line for _, line in rows]
    return [_prompt(line, f"Line {number} of {path}") for number, line in rows]


def _prompt(line: str, where: str) -> str:
    try:
        prompts = [value for key, value in json.loads(line).items() if key.strip().lower() == "prompt"]
    except (ValueError, AttributeError, RecursionError):
        prompts = []
    if len(prompts) != 1 or not isinstance(prompts[0], str) or not prompts[0].strip():
        raise InputError(f'{where} has no prompt: write each line as {{"prompt": "..."}}.')
    return prompts[0]
