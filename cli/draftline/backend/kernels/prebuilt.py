"""Finds the kernels that a platform wheel holds. Run as a program, it compiles them into a folder."""

import shutil
import sys
import tempfile
from pathlib import Path

from draftline.backend import library
from draftline.backend.kernels import build
from draftline.backend.kernels.errors import UnavailableError
from draftline.backend.kernels.instruction_sets import PREBUILT, Prebuilt, of_this_machine, runs_here

FOLDER = build.SOURCES / "compiled"
"""Only a platform wheel has it."""


def path_of(one: Prebuilt) -> Path:
    """The name holds llama-cpp-python's version, so that no build meets a ggml that it was not made for."""
    return FOLDER / f"{one.name}-for-{library.VERSION}.so"


def compile_all(folder: Path) -> None:
    """Compiles every build for this kind of machine, and tests those that this CPU can run."""
    folder.mkdir(parents=True, exist_ok=True)
    for one in (one for one in PREBUILT if one.instruction_set in of_this_machine()):
        with tempfile.TemporaryDirectory() as work:
            build.compile_to(fresh := Path(work, "kernels.so"), one.flags)
            if runs_here(one):
                build.self_test(fresh)
            shutil.move(fresh, folder / path_of(one).name)
        print(f"{one.name}: {'passed its self-test' if runs_here(one) else 'compiled, for other CPUs'}")


if __name__ == "__main__":
    try:
        compile_all(Path(sys.argv[1]))
    except UnavailableError as error:
        sys.exit(f"Error: {error.cause}: {error.fix}.")
