"""Finds out whether llama.cpp's AMX code runs. Some versions of GCC compile it into a crash."""

import signal
import subprocess
import sys
from pathlib import Path

from draftline.backend import library
from draftline.reporting import Reporter
from draftline.storage import records

_TRIAL = Path(__file__).with_name("amx_trial.py")
_CRASHES = (-signal.SIGSEGV, -signal.SIGILL)


def is_broken() -> bool:
    """Tries it once for each build of llama.cpp, and says so then if it crashes."""
    if not _is_built():
        return False
    record = records.path_for(
        "amx", [*map(records.file_identity, sorted(library.folder().glob("*ggml-cpu*")))]
    )
    if isinstance(known := records.read(record), bool):
        return known
    command = [sys.executable, "-P", str(_TRIAL), library.ggml()._name]
    status = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True).returncode
    if status == 0 or status in _CRASHES:
        records.write(record, status != 0)
    if status in _CRASHES:
        Reporter().note(
            "This build of llama.cpp crashes in its AMX code, so its own kernels will run without repacked "
            "weights, which is slower. To mend it, build it as docs/install.md says."
        )
    return status != 0


def _is_built() -> bool:
    return bool(getattr(library.ggml(), "ggml_cpu_has_amx_int8", lambda: 0)())
