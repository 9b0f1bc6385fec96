"""Says why this machine's GPU is not among llama.cpp's devices, and how to mend that."""

import re
import shlex
import sys
from pathlib import Path

from draftline.backend import gpu_backends, library
from draftline.placement.gpus import Backend, Gpu


def backend_for(gpu: Gpu) -> Backend | None:
    """Returns the backend of this build that suits the GPU, if it has one."""
    return next((backend for backend in gpu.backends if backend.library in gpu_backends.load()), None)


def explain(gpu: Gpu) -> str:
    if built := backend_for(gpu):
        error = gpu_backends.load()[built.library]
        cause = f"cannot be loaded ({error})" if error else "does not see it"
        return (
            f"The {gpu.name} is unused, as llama.cpp's {built.name} backend {cause}: install or update the "
            f"GPU's driver, or after a change of toolkit run `{_command(built)}`."
        )
    usable = [backend for backend in gpu.backends if backend.has_compiler]
    first = "" if usable else f"install {gpu.backends[0].toolkit}, then "
    fix = f"{first}run `{_command((usable or gpu.backends)[0])}`"
    if gpu.is_weak:
        return f"The {gpu.name} is an integrated one, which gains little. To try it all the same, {fix}."
    return f"This build of llama.cpp cannot use the {gpu.name}: {fix}."


def _command(backend: Backend) -> str:
    arguments, home = f"CMAKE_ARGS=-D{backend.option}=on", Path(sys.prefix)
    if (home / ".draftline-ready").exists():  # scripts/setup has made this environment.
        kept = stored.read_text(encoding="utf-8") if (stored := home / "cmake-args.txt").exists() else ""
        others = re.sub(rf"-D{backend.option}=\S*", "", kept).strip()
        value = shlex.quote(f"{others} -D{backend.option}=on".strip())
        return f"CMAKE_ARGS={value} {shlex.quote(str(home.parent / 'scripts/setup'))} rebuild"
    python, package = shlex.quote(sys.executable), f"--no-deps llama-cpp-python=={library.VERSION}"
    if (home / "uv-receipt.toml").exists():
        return f"{arguments} uv pip install --python {python} --reinstall --no-cache {package}"
    return f"{arguments} {python} -m pip install --force-reinstall --no-cache-dir {package}"
