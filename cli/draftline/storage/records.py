"""Reads and writes small JSON files in the cache folder. One that is absent or damaged is made again."""

import hashlib
import json
import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from draftline.storage import folders


def path_for(folder: str, *identity: object) -> Path:
    return folders.cache(folder) / f"{hashlib.sha256(repr(identity).encode()).hexdigest()[:24]}.json"


def file_identity(path: Path) -> tuple[object, ...]:
    """Returns a value that changes whenever the file does."""
    with suppress(OSError):
        found = path.stat()
        return str(path), found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
    return (str(path),)


def read(path: Path) -> Any:
    """Returns the file's JSON value, or None if the file is absent or damaged."""
    with suppress(OSError, ValueError, RecursionError):
        return json.loads(path.read_bytes())
    return None


def write(path: Path, value: object) -> None:
    """Writes the file atomically. Errors are ignored, as a cache that cannot be written only costs time."""
    partial = path.with_suffix(f".{os.getpid()}")
    with suppress(OSError):
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            partial.write_text(json.dumps(value))
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
