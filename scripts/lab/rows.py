"""`scripts/bench rows`: whether `batch` needs more memory for more rows."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from draftline.commands.options import for_engine, whole_numbers, with_options
from draftline.errors import RunError
from lab.fresh import command_line


@with_options(["model", "draft", "threads", "parallel", "max_tokens"])
def rows(
    profile: str | None,
    flags: dict[str, object],
    counts: Annotated[str, typer.Option(metavar="N,N", help="Rows in each batch.")] = "1000,10000",
) -> None:
    """Print the peak resident megabytes of a batch of each size."""
    options = {"max_tokens": 4} | for_engine(flags)
    peaks = {}
    shared = "Think it over. " * 30  # Long prompts would show a leak soonest. Their start is read once.
    for count in whole_numbers(counts, "--counts", 10**7):
        with tempfile.TemporaryDirectory() as folder:
            prompts = Path(folder) / "prompts.txt"
            prompts.write_text("".join(f"{shared} Add {row} and 7.\n" for row in range(count)))
            words = ["batch", str(prompts), "-o", f"{folder}/results.jsonl"]
            child = subprocess.Popen(command_line(words, profile, options))
            _, child.returncode, usage = os.wait4(child.pid, 0)
        if child.returncode:
            raise RunError(f"The batch of {count} rows failed: see its message above.")
        peaks[count] = round(usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6, 1)
    print(json.dumps(peaks))
