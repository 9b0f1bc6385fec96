"""Opens the user's editor, and copies to the clipboard."""

import base64
import os
import shlex
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from draftline.errors import InputError, brief

# Each clipboard command comes with an environment variable that it needs. PATH stands for no condition.
_COPIERS = (
    ("pbcopy", "PATH"),
    ("wl-copy", "WAYLAND_DISPLAY"),
    ("xclip -selection clipboard", "DISPLAY"),
    ("xsel --clipboard --input", "DISPLAY"),
)


def edit(path: Path) -> None:
    """Returns when the editor has been closed."""
    usual = next(filter(shutil.which, ("editor", "nano", "vi")), "vi")
    editor = os.environ.get("VISUAL") or os.environ.get("EDITOR") or usual
    try:
        status = subprocess.run([*shlex.split(editor), path], check=False).returncode
    except (OSError, ValueError) as error:
        raise InputError(
            f"The editor {editor} cannot be started ({brief(error)}): name one in EDITOR."
        ) from None
    if status:
        raise InputError(
            f"The editor {editor} ended with status {status}: try again, or name another in EDITOR."
        )


def copy(text: str) -> str:
    """Copy text to the clipboard. Returns a sentence that tells the user what was done."""
    data = text.encode(errors="replace")
    for command, needed in _COPIERS:
        if os.environ.get(needed) and shutil.which(command.split()[0]):
            with suppress(OSError, subprocess.SubprocessError):
                quiet = subprocess.DEVNULL
                subprocess.run(command.split(), input=data, stdout=quiet, stderr=quiet, timeout=5, check=True)
                return f"Copied {len(text):,} characters."
    if not sys.stderr.isatty():
        raise InputError("There is no clipboard to copy to: install wl-copy, xclip or xsel.")
    print(f"\x1b]52;c;{base64.b64encode(data).decode()}\a", end="", file=sys.stderr, flush=True)
    return f"Asked the terminal to copy {len(text):,} characters, which not every terminal allows."
