"""A benchmark's prompts: built in, or from a file."""

import io
import tomllib
from pathlib import Path
from typing import NamedTuple

from draftline.batch.reader import read_records
from draftline.errors import InputError
from draftline.text.files import MAX_PROMPT_BYTES, read_text


class Case(NamedTuple):
    prompt: str
    kind: str = ""


def built_in() -> list[Case]:
    table = tomllib.loads(Path(__file__).with_name("prompts.toml").read_text(encoding="utf-8"))
    return [Case(prompt.strip(), kind) for kind, prompt in table.items()]


def read_prompts(path: Path) -> list[Case]:
    """From any format that `batch` reads."""
    text, subject = read_text(path, "prompt file", MAX_PROMPT_BYTES), f"The prompt file {path}"
    cases = []
    for line, fields, problem in read_records(io.BytesIO(text.encode()), path.suffix.lower(), subject):
        named = [(key.strip().lower(), value) for key, value in fields]
        prompts = [value for key, value in named if key == "prompt"]
        if problem or len(prompts) != 1 or not isinstance(prompts[0], str) or not prompts[0].strip():
            raise InputError(f"Line {line} of {path} {problem or 'has no prompt: give it one, as text'}.")
        cases.append(Case(prompts[0], str(dict(named).get("category") or "")))
    if not cases:
        raise InputError(f"{subject} is empty: write one prompt a line.")
    return cases
