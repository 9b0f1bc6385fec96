"""Says which background process a command may use: only one that would answer just as the command would.

Each version of the code, and each environment that could change an answer or its speed, has its own.
"""

import hashlib
import importlib.util
import os
import re
import resource
import shutil
import sys
from pathlib import Path

from draftline.placement import memory
from draftline.storage import records

_RELEVANT = re.compile(
    r"(HOME|CC|TZ|XDG_CACHE_HOME|(?i:\w+_proxy)|REQUESTS_CA_BUNDLE|PYTHON(PATH|HOME|UTF8))$"
    r"|(GGML|LLAMA|HF|HUGGINGFACE|HUGGING_FACE|TRANSFORMERS|SSL|LD|DYLD|OMP|GOMP|KMP|OPENBLAS|MKL)_"
    r"|(CUDA|HIP|ROCR|HSA|GPU|VK|MESA|ONEAPI|ZE|SYCL|MTL)_"
)
_HOLDS_PATHS = re.compile(r"(HOME|CACHE|PATH|_DIR|_FILE|_BUNDLE)$")


def environment() -> dict[str, str]:
    """Returns this process's environment, with paths that mean the same from any folder."""

    def anchored(name: str, value: str) -> str:
        if not (value and _RELEVANT.match(name) and _HOLDS_PATHS.search(name)):
            return value
        paths = value.split(os.pathsep) if name.endswith("PATH") else [value]
        return os.pathsep.join(
            path if path.startswith(("~", "$")) else str(Path(path).absolute()) for path in paths
        )

    return {name: anchored(name, value) for name, value in os.environ.items()}


def of_code() -> str:
    """Changes whenever draftline or llama.cpp is installed again or edited."""
    package, found = Path(__file__).resolve().parents[1], importlib.util.find_spec("llama_cpp")
    files = [found.origin] if found and found.origin else []
    for folder, inner, names in os.walk(package):
        inner[:] = sorted(set(inner) - {"__pycache__"})
        files += (f"{folder}/{name}" for name in sorted(names))
    return _digest(sys.prefix, sys.version, *(records.file_identity(Path(file)) for file in files))


def of_surroundings() -> str:
    variables = sorted((name, value) for name, value in environment().items() if _RELEVANT.match(name))
    cpus = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else None
    limits = memory.total(), resource.getrlimit(resource.RLIMIT_AS), os.getpriority(os.PRIO_PROCESS, 0)
    return _digest(
        variables, sys.getfilesystemencoding(), cpus, limits, any(map(shutil.which, ("cc", "gcc", "clang")))
    )


def _digest(*facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:8]
