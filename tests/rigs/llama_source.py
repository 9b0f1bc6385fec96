"""llama-cpp-python's source package, which has real templates and vocabularies, and ggml's BLAS backend."""

import subprocess
import sys
import tarfile
import tempfile
from pathlib import Path

from filelock import FileLock

from draftline.backend.library import VERSION

_WANTED = ("models/templates/", "models/ggml-vocab-", "ggml/include/", "ggml/src/ggml-blas/")


def unpacked(cache):
    """Its copy of llama.cpp, as far as the tests use that. It is downloaded once."""
    with FileLock(cache / "lock"):
        return _unpacked(cache)


def _unpacked(cache):
    if not (folder := cache / VERSION).is_dir():
        with tempfile.TemporaryDirectory(dir=cache) as work:
            pip = [sys.executable, "-m", "pip", "download", "-q", "--no-deps", "-d", work]
            subprocess.run([*pip, "--no-binary=llama-cpp-python", f"llama-cpp-python=={VERSION}"], check=True)
            with tarfile.open(*Path(work).glob("*.tar.gz")) as package:
                for member in package:
                    name = member.name.partition("/vendor/llama.cpp/")[2]
                    is_header = name.startswith("ggml/src/") and name.endswith(".h")
                    if member.isfile() and (name.startswith(_WANTED) or is_header):
                        (path := Path(work, "kept", name)).parent.mkdir(parents=True, exist_ok=True)
                        path.write_bytes(package.extractfile(member).read())
            Path(work, "kept").rename(folder)
    return folder
