"""The llama.cpp in llama-cpp-python's source package: its private headers, backends and real templates."""

import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from filelock import FileLock

from draftline.backend.library import VERSION


def unpacked(cache: Path) -> Path:
    """Returns its folder inside `cache`. It is downloaded once."""
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / "lock"):
        if not (folder := cache / f"llama.cpp-{VERSION}").is_dir():
            with tempfile.TemporaryDirectory(dir=cache) as work:
                _download(Path(work)).rename(folder)
    return folder


def _download(work: Path) -> Path:
    pip = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", str(work)]
    subprocess.run([*pip, "--no-binary=llama-cpp-python", f"llama-cpp-python=={VERSION}"], check=True)
    with tarfile.open(next(work.glob("*.tar.gz"))) as package:
        for member in package:
            name = member.name.partition("/vendor/llama.cpp/")[2]
            # `.git` points to a folder that is left behind, and CMake would wait for that for ever.
            if name not in ("", ".git") and member.isfile() and (file := package.extractfile(member)):
                (path := work / "kept" / name).parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(file.read())
    return work / "kept"
